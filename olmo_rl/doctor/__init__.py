"""Tries each link that a run needs, on the machines themselves."""
