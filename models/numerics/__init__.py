"""The models' shared types, and the inverse Wishart distribution, which PyMC lacks."""
