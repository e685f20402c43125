"""What actors run on: Ray, or the caller's own process."""
