"""From messages to text, in whatever form a model's chat template needs."""
