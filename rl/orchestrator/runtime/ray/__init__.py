"""The Ray runtime. No other package imports Ray."""
