"""msgspec structs that validate requests, serialize responses and define the OpenAPI components.

A struct's name and docstring are part of the published OpenAPI document.
"""
