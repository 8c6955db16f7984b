"""The PostgreSQL dialect. `backend` is its only entry point."""
