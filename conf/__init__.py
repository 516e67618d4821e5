"""Esper's YAML, for `hydra.initialize_config_module("esper.conf")`."""
