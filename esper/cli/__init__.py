"""This package implements the four `esper-*` commands, which load torch late to fail quickly."""
