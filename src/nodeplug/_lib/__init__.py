"""Plumbing that the plugin and the tools share. Nothing here is public, or knows a driver."""
