"""The commands. Only this package knows Hydra, and it loads torch as late as it can."""
