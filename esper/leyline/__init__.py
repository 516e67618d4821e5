"""Leyline, the lines that join everything: the contracts that the other packages share."""
