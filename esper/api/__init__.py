"""Holds the functions that `esper` exports, one file for each. The commands call the same ones."""
