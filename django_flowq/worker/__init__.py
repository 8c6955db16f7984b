"""The supervised worker."""
