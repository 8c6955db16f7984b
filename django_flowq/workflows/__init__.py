"""Workflows.

`flow` builds a definition, `validation` turns it into `specs`, `start` stores it, and `engine` advances it as
its jobs finish.
"""
