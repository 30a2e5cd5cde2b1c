"""Closed-form posteriors by variable elimination: recognize a conjugate conditional, marginalize it, and repeat."""
