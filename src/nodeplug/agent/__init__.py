"""The built-in driver: it offers the paths and hardware that a configuration names."""

from nodeplug.agent.driver import Agent, load_agent

__all__ = ["Agent", "load_agent"]
