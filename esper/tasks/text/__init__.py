"""Text to model: TinyStories, and the user's own."""
