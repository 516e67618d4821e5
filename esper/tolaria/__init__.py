"""Tolaria, the academy: the whole inner loop, in which one host trains and grows."""
