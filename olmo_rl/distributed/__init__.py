"""The control group and weight transport."""
