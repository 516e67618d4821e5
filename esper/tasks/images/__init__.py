"""This package loads images to classify: the built-in data sets, and a user's own."""
