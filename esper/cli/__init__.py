"""This package holds the four commands. They load torch late, so that mistakes fail quickly."""
