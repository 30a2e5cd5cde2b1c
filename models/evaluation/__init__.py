"""Any PyMC model as a function: its log density, its simulator, its transforms and the search for its modes."""
