"""Tamiyo holds the policies that decide which modules to add to a model while it trains."""
