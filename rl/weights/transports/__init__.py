"""Ways for weights to go from learner ranks to engines, beside ZeroMQ. A file each: `base.py` says how."""
