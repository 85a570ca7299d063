"""The program as its own DaemonSet runs it: `nodeplug check --manifest`."""
