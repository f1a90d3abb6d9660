"""Trying a GPU job with no GPU: its training step on fake tensors, its engines' room, and the launch checks."""
