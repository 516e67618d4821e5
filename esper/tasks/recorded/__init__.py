"""This package has `task=recorded`: training runs that were played once, with every decision."""
