"""Durable functions: jobs that sleep, wait for messages and run children by suspending.

A run reads and writes its `history`. A step that cannot finish raises `Blocked`, the run ends with the
outcome `suspended`, and `suspensions` resumes the job later. The function then runs from the top.
"""
