"""Fitting a recipe to a cluster from the model's shape: `rl check --plan`."""
