"""Named variables as one vector: its layout, its linear constraints, its covariance and its saved digits."""
