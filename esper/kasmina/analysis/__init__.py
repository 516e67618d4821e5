"""This package analyses a user's model: where seeds can grow, and what it and they cost."""
