"""`rl tune-harness`: searching a harness's code, with the weights fixed."""
