"""Live updates over server-sent events and WebSockets, and long polls for remote workers."""
