"""Speed, measured beside other queues in one run on one PostgreSQL."""
