"""Validation of the estimators' inputs: their data and their settings."""
