"""`task=assorted` draws varied random models and data, to train a policy that suits any model."""
