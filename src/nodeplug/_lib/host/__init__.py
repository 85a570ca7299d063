"""The machine: files and their text, file events, sysfs, /proc, locks, child processes and time.

It is the lowest part of `_lib`. A node loads much of it, so only `yaml_loader` imports YAML.
"""
