"""Prefix trees, log-probabilities, the training step and its DeepSpeed ranks."""
