"""Diagnose a node or a log. It changes nothing, and imports neither the SDK nor the agent.

`collectors/` do the I/O and fill in `facts.py`. `rules/` are pure, and turn facts into findings.
Every node imports `messages/`, and with it this file, which must therefore import nothing.
"""
