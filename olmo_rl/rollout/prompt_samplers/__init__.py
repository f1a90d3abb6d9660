"""Choosing which prompts to sample next, from how each has fared."""
