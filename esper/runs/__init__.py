"""This package reads and writes a run's folder, its provenance, and a sweep's plan."""
