"""The one training loop, with evaluation, guards and callbacks."""
