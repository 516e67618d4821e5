"""This package saves, loads and exports models together with the modules added in training."""
