"""Statements that have one shape on every dialect, built from the fragments of `Backend`."""
