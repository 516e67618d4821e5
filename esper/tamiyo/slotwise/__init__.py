"""This package has `policy=slotwise`, one network that can add any kind of module to any model.

It observes their measured properties, and never their names.
"""
