"""What a user asks for, callable from Python: train, check, evaluate, select, submit, serve and tune."""
