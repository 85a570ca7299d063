"""Network drivers: the events of a container runtime, over NRI, become `attach` and `detach`."""
