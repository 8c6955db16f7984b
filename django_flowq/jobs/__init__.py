"""A job's states. Each transition is written once, for a set of jobs.

The path of one job, in reading order:

1. `enqueue` applies middleware and backpressure, and `rows` builds and inserts the row.
2. `partition_scheduler` chooses a partition, and `claim` marks its first jobs as running.
3. `execute` calls the handler. `failures` converts an exception to a Failure.
4. `finalize` records the outcome, using `retry_policy` and `dead_letters` after a failure.

Every transition ends in `transitions.apply_follow_ups`, which reaches workflows through `owners`.
"""
