"""Judges a policy: beside its rivals on the same fresh hosts, with paired intervals."""
