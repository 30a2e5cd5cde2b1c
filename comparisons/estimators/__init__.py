"""A fitted estimator and its summary against its PyMC twin."""
