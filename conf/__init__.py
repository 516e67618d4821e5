"""This package holds Esper's YAML, for `hydra.initialize_config_module("esper.conf")`."""

import esper.config.composer  # noqa: F401  (registers the schemas that the files start from)
