"""This package defines the modules (seeds) that can be added to a model while it trains."""
