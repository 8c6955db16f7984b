"""Schedules: parsing their rules, saving them, and dispatching their jobs."""
