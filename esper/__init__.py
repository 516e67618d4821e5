"""Esper trains neural networks that gain modules as they learn; `__init__.pyi` lists the API.

Each name is imported when it is first used, since PyTorch takes seconds to load.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
