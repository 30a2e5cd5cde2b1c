"""Simulation-based calibration (Talts et al., 2018): a correct posterior ranks the true parameters uniformly."""
