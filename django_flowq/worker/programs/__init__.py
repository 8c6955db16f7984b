"""The operating-system processes that handlers start: attributing them to runs, and terminating them."""
