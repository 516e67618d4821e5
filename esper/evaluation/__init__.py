"""Compares growth policies with baselines, and grown models with ungrown ones, with intervals."""
