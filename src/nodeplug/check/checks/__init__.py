"""The checks, by subject. Their IDs are public and never change."""
