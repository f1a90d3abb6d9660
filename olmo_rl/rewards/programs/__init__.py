"""The verifiers `code` and `code_stdio`, which run a completion's program against tests."""
