"""A chain of stages: from one recipe to a recipe for each, and running them in turn."""
