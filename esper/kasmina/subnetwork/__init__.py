"""This package runs a model as a smaller part of itself, whose other blocks and channels sleep."""
