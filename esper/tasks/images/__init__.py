"""Images to classify: the built-in sets, and the user's own."""
