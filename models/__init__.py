"""The models in PyMC, and NUTS. Everything here takes plain arrays and shares no formula with `analytic`."""
