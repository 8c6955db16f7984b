"""What follows a commit: signals, wake-ups, counters, and the ways to observe a job or workflow."""
