"""Nissa, the senses: what people see of a run."""
