"""Makes a checkout's `conf/` the package `esper.conf`. A wheel has that package in its place."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

from esper.config.composer import CONF_DIR

if spec := spec_from_file_location(__name__, CONF_DIR / "__init__.py"):
    sys.modules[__name__] = module_from_spec(spec)
