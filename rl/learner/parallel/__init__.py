"""Dividing one model's work among ranks, by sequence or by expert."""
