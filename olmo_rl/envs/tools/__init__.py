"""What the policy can call: Python functions in worker processes, a sandboxed `python`, and MCP servers."""
