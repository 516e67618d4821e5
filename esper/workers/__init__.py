"""Executes model training runs (episodes) in this process, in subprocesses, or on Ray."""
