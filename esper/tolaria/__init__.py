"""Tolaria is the inner loop, in which one model trains while a policy adds modules to it."""
