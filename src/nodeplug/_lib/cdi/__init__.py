"""The Container Device Interface: building specs, and reading them as a container runtime does.

`spec` is pure. `registry` reads directories, and nothing here writes a file.
"""
