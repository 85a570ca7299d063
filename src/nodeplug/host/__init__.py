"""The machine: files, file events, locks, directories and time."""
