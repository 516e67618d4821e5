"""Kasmina, the body that grows: hosts, their slots, and the seeds in them."""
