"""This package has the seeds that are added to a model, and the blueprints that build them."""
