"""Sampling a benchmark on one weight version, and its statistics."""
