"""Public test helpers, which run jobs in a test's own thread and transaction by the same code as a worker."""

from django_flowq.testing.assertions import assert_enqueued, assert_no_failures, get_failed_jobs
from django_flowq.testing.eager import run_eagerly
from django_flowq.testing.fake_context import FakeContext
from django_flowq.testing.running import drain, run_next

__all__ = [
    "FakeContext",
    "assert_enqueued",
    "assert_no_failures",
    "drain",
    "get_failed_jobs",
    "run_eagerly",
    "run_next",
]
