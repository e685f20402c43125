"""OpenAI's and Anthropic's APIs, through which an outside harness calls the policy."""
