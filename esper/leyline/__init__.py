"""Leyline holds the plain data types that the other packages share, and imports none of them."""
