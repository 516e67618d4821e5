"""Holds the functions that `esper` exports, in a file for each verb. The commands call them too."""
