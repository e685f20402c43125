"""Engines turn token ids into sampled token ids, and take new weights between two tokens."""
