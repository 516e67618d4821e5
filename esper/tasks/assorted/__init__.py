"""`task=assorted` draws hosts and data as varied as users' are, to train a policy for any model."""
