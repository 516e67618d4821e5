"""This package ranks and plots many runs, for `esper-report`."""
