"""Flow control: decides which jobs may start. It never finalizes a job."""
