"""Implements the public functions, such as `esper.grow` and `esper.train`, which the CLI calls."""
