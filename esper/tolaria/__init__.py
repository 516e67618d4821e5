"""Tolaria, the academy: the inner loop, where a host is trained, validated and rescued."""
