"""Simic is the outer loop: it runs rounds of episodes on many hosts, and trains the policy."""
