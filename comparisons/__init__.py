"""Tests of whether a claimed posterior agrees with a model. Names load lazily, so the command line starts quickly."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
