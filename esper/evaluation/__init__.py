"""Measures whether adding modules in training beats baselines, with confidence intervals."""
