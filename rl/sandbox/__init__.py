"""Isolated execution of what the policy wrote."""
