"""Data sets, and the tasks that pair one with a host and a metric."""
