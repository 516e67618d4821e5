"""Simic is the outer RL loop: it trains many models as episodes, and updates the policy on them."""
