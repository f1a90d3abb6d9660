"""The one way to start, watch, talk to and end a child process. Nothing here imports torch."""
