"""Functions that return a config."""
