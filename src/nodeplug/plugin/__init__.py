"""The plugin's side: `Driver`, and what runs it."""
