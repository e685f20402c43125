"""Where a run's figures go while it trains: the screen, Prometheus, TensorBoard and Weights & Biases."""
