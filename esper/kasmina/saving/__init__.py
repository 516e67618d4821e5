"""This package saves, loads and exports grown models."""
