"""The types that every part speaks, plugin loading and errors."""
