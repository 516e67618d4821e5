"""`esper-report`: many runs, ranked and drawn."""
