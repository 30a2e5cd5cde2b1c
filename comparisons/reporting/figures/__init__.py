"""Plotting functions. Each draws on the matplotlib axes that it is given, or on new ones, and returns them."""
