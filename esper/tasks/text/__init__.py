"""This package loads text for language modelling: TinyStories, and a user's own."""
