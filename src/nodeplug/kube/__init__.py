"""Access to the API server, and the versions of resource.k8s.io."""
