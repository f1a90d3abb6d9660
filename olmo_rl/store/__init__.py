"""The run folder's formats, and their audit."""
