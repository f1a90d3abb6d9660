"""Running Python programs that nobody has read, with no service, no root and no container of their own.

runner.Sandbox ──► fork_server.ForkServer ═══► server.py ── fork ──► confinement.py, then inside.py
(the caller's process)                         (a clean process)     (one process for each run)
"""
