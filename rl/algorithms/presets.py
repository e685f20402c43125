"""An algorithm is a preset of recipe keys, each of which a recipe can override."""

GRPO = {"advantage": "standardised", "loss": "clipped"}
# On fresh samples its gradient is GRPO's. It loses less on very stale ones, but can lose more on slightly stale ones.
ASYNC_GRPO = {"advantage": "standardised", "loss": "probability_masked"}
DR_GRPO = {"advantage": "centred", "loss": "clipped", "normalise": "constant"}
RLOO = {"advantage": "leave_one_out", "loss": "reinforce", "normalise": "constant", "correction": "truncated"}
DAPO = {"advantage": "standardised", "loss": {"use": "clipped", "clip_high": 0.28}, "refill": True, "overlong": True}
# Its clip range is far narrower than the drift of a stale sample, so that drift is corrected apart.
GSPO = {"advantage": "standardised", "loss": "gspo", "normalise": "sequences", "correction": "truncated"}
CISPO = {"advantage": "standardised", "loss": "cispo"}
PPO = {"advantage": "gae", "loss": "clipped", "critic": True, "whiten": True}
