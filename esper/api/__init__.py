"""The functions that `esper` exports. The commands stand on the same ones."""
