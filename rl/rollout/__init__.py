"""Running environments: chat rendering and the recording policy."""
