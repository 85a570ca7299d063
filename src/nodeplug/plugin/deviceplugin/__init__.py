"""The device plugin API: a socket for each resource. It never needs an API server."""
