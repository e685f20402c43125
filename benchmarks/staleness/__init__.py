"""What stale samples cost in learning, and which remedies help. docs/staleness.md has the method and the results."""
