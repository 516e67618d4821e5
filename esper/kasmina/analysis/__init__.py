"""This package finds where modules can be added to a user's model, and measures their cost."""
