"""Diagnose a node: collectors gather facts, and pure rules turn the facts into findings."""
