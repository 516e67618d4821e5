name: slotwise
