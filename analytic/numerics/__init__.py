"""Numerical building blocks of the closed forms: distributions, factorizations and parallel sums over rows."""
