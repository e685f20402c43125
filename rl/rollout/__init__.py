"""Playing episodes: the policy that records tokens, with agents, the gateway and grading."""
