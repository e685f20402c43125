"""A module for each kind of stage, with its options. `base.Method` is what they implement."""
