"""Tables: rows of numbers and text, with one column to predict."""
