"""Formulas such as `log(y) ~ a * b + C(g) + spline(t)`. They are read as data: none is ever run as Python."""
