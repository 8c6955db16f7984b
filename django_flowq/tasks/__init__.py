"""Task declarations: tasks, calls, limits and the registry. This package writes nothing to the database."""
