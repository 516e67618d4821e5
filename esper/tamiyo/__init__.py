"""Tamiyo, the strategist: what a policy sees, what it may do, and the policies themselves."""
