"""The codec that converts Python values to and from JSON with their types. Start at `codec`."""
