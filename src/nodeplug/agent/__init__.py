"""The built-in driver: it offers the paths and hardware that a configuration names.

`config/` reads the configuration, and `discovery/` finds its devices. The agent writes no file.
It stands on the SDK's public names, its values, and `cdi` and `host` of `_lib`; never on `plugin`.
"""

from nodeplug.agent.driver import Agent, load_agent

__all__ = ["Agent", "load_agent"]
