"""`rl serve`: answering users, and learning from their feedback."""
