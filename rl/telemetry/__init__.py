"""What a run shows: progress, metrics and statistics."""
