"""Statistics of a run's figures. Nothing here does I/O."""
