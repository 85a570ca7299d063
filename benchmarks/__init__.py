"""nodeplug's speed and size beside its peers'. docs/performance.md describes the method."""
