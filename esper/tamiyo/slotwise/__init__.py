"""`policy=slotwise`: one network for any slots and blueprints, known by what they are."""
