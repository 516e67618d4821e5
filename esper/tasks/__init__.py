"""This package loads data sets, and pairs each with a model to train and a metric, as a task."""
