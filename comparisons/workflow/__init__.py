"""The Bayesian workflow. Each Monte Carlo estimate is compared with its closed form, where one exists."""
