"""Regression diagnostics: tests for model misspecification, each with a suggested change."""
