"""This package loads tables of numbers and text, with one column to predict."""
