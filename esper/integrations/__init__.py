"""This package connects Esper to other libraries, each of which is an optional extra."""
