"""Runs Celery's own integration tests against flowq's workers. See `__main__`."""
