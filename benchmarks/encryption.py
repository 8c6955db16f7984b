"""The cost of encrypting the jobs of a drain."""

import base64
import os
from functools import partial

from django.test import override_settings

from benchmarks.drain import build_enqueuer
from benchmarks.encrypted_noop import encrypted_noop
from benchmarks.harness import scenario
from benchmarks.tasks import noop


@scenario
def drain_encrypted(bench):
    count, flowq = (
        bench.scale_count(100_000),
        {"ENCRYPTION_KEYS": [base64.b64encode(os.urandom(32)).decode()]},
    )
    with override_settings(FLOWQ=flowq):
        plain_rate, encrypted_rate = bench.measure_medians(
            *(
                partial(bench.drain_rate, build_enqueuer(task, count), FLOWQ=flowq)
                for task in (noop, encrypted_noop)
            )
        )
    bench.report("Drain, encrypted", encrypted_rate, "jobs/s", baseline=("plain", plain_rate), at_least=0.7)
