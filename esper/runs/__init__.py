"""This package reads and writes a run's files: results, provenance, and a sweep's list of jobs."""
