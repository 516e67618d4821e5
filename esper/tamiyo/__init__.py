"""Tamiyo holds the policies that decide what grows, with their observations and action masks."""
