"""Cancels and deletes jobs or a tenant's work, with every row that is derived from them."""
