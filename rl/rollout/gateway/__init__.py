"""An OpenAI-compatible endpoint through which an outside harness calls the policy."""
