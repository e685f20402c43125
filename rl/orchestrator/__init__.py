"""Deciding what runs where and when, on Ray."""
