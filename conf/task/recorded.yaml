# Looks episodes up in recorded runs of a few hundred hosts, and trains nothing.
dataset: recorded
