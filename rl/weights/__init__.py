"""The weight stream from learner ranks to engines."""
