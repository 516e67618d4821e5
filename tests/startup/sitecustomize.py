"""Python runs this in each process that the tests start, since conftest.py puts it on the path.

PyTorch makes a million objects as it loads. Searching those for garbage, then and at the exit,
is a fifth of a short process's life.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
