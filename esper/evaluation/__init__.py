"""Compares a policy with baselines, and a grown model with its twin, with paired intervals."""
