"""The studies: worked examples that fit one model twice. Each is a script, which can be copied and changed."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
