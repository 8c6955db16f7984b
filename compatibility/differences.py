"""The tests that pass on Redis and cannot pass on flowq. docs/celery.md lists them too."""

from fnmatch import fnmatchcase

_PATTERNS_BY_REASON = {
    "it reads Redis's own keys or subscriptions": [
        "test_chord::test_chord_on_error",
        "test_task_redis_result_backend::test_asyncresult_*_cancels_subscription",
    ],
    "it reads or clears celery.worker.state, in the test's own process": [
        "test_tasks::test_send_task_without_ignore_result_*",
        "test_tasks::test_revoked_by_headers_simple_canvas",
        "test_task_redis_result_backend::test_retry_preserves_ignore_result_*",
    ],
    "it expects the worker to send task_received in the test's own process": [
        "test_signal_bound_method_receivers::*",
        "test_stamping_mechanism::test_task_received_has_access_to_stamps",
        "test_stamping_mechanism::test_*linking_stamped_sig",
        "test_task_replacement::test_replaced_task_nesting_level_*",
        "test_task_replacement::test_replaced_task_nesting_chain",
    ],
}


def find_reason(test_name):
    for reason, patterns in _PATTERNS_BY_REASON.items():
        if any(fnmatchcase(test_name, pattern) for pattern in patterns):
            return reason
    return None
