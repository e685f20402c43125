"""The stored formats: checkpoints, JSON Lines files, episodes and served versions."""
