"""The supervisor: starts, monitors and replaces worker processes, and renews their leases."""
