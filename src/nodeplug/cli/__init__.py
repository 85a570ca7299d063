"""The commands: each parses, calls and prints. Only this package handles signals."""
