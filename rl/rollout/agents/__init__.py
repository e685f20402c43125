"""Environments in which the policy acts through tools."""
