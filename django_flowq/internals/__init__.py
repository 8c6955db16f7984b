"""Every use of a library's undocumented API, in one module for each library.

tests/internals/ fails when a release of a library changes the behaviour that these modules rely on.
"""
