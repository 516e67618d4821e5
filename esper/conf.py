"""This module makes the `conf/` folder importable as `esper.conf` in a source checkout."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

import esper.config.composer  # noqa: F401  (registers the schemas that the files start from)
from esper.config.schema import CONF_DIR

if spec := spec_from_file_location(__name__, CONF_DIR / "__init__.py"):
    sys.modules[__name__] = module_from_spec(spec)
