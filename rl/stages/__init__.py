"""The training loop, and the methods that feed it."""
