"""From the flags of an open-instruct GRPO script to a config.

`flags` lists what is known, `parse` reads a command line, and `translate` has each of `sections/` fill in a `Draft`.
"""
