"""Nissa shows runs to people: on the console, in TensorBoard, in trackers and in reports."""
