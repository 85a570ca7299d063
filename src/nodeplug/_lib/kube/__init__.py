"""What we know of Kubernetes: its objects and releases, and a client for its API server.

A node's daemon imports this, so a module that needs YAML or CEL is imported only on use.
"""
