"""Running graders in isolation, and combining their scores."""
