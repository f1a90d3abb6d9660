"""What runs on each node of a Beaker job. It imports torch only in child processes, so it answers signals at once."""
