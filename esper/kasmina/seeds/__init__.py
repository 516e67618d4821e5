"""This package has the modules added to a model in training (seeds), and their builders."""
