"""The textbook models extended for the estimators. On data that both accept, the posterior is the same."""
