"""A number from a completion."""
