"""The undocumented part of asgiref that the worker's event loop needs."""

from concurrent.futures import ThreadPoolExecutor

from asgiref.sync import SyncToAsync


def set_thread_sensitive_executor(executor: ThreadPoolExecutor) -> None:
    """Submit this process's thread-sensitive `sync_to_async` calls, such as the async ORM's, to `executor`.

    `ThreadSensitiveContext` would start a thread for each job, and offers no way to interrupt its calls.
    """
    SyncToAsync.single_thread_executor = executor
