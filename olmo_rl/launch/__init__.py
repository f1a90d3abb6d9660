"""A run as a Beaker job."""
