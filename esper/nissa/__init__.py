"""This package reports on training runs: on the console, in TensorBoard, trackers and HTML."""
