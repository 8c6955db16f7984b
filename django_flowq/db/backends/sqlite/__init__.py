"""The SQLite dialect. `backend` is its only entry point."""
