"""Judging from a run's figures whether it is going wrong. No I/O."""
