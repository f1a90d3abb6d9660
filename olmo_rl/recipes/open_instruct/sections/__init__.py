"""Each function reads the flags of one subject, and writes their keys and notes in the `Draft`."""
