"""A worker process: claims jobs, executes their handlers and records their outcomes."""
