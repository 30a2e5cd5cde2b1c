"""NUTS for any PyMC model. No code here is specific to the five twins."""
