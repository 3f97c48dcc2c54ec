"""A conversation as the rest of the package reads it."""
