"""Dynamic Resource Allocation: registration, claims and ResourceSlices."""
