"""The command line: arguments in, progress out."""
