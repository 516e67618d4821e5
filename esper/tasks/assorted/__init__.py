"""This package samples varied models and data, to train a growth policy that generalises."""
