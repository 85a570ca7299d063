"""Values and errors. Nothing here does I/O."""
