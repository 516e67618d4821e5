"""This package runs episodes: in this process, in subprocesses, or on Ray."""
