"""Container Device Interface specs: build, validate, resolve."""
