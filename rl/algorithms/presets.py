"""An algorithm is a preset of recipe keys, each of which a recipe can override."""

GRPO = {"advantage": "standardised", "loss": "clipped"}
