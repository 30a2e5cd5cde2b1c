"""Fitting a Gaussian mixture: EM, the search for its best fit, and three references for its posterior."""
