"""This package has `policy=slotwise`, one network that works with any slots and blueprints.

It observes their measured properties, and never their names.
"""
