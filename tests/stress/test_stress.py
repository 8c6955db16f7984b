"""Short runs of `python -m stress`, and proof that its checker can fail."""

import os

import pytest
from django.db import connection

from tests.support.processes import ROOT, Program


@pytest.fixture
def stress(tmp_path):
    def run(*flags):
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
        arguments = ("-m", "stress", "--database", connection.vendor, "--workers", 2, "--restarts", 0)
        program = Program([*arguments, *flags], tmp_path / "log", environment)
        try:
            return program.wait(220), program.output
        finally:
            # SIGTERM, not SIGKILL: it must stop its own workers and server.
            program.stop()

    return run


@pytest.mark.long
@pytest.mark.timeout(300)
def test_stress_one_fault_of_each_kind_passes(stress):
    exit_code, output = stress("--jobs", 3000, "--faults", 9 if connection.vendor == "postgresql" else 5)

    assert exit_code == 0 and "PASSED" in output, output
    assert " lost" in output, "No fault affected a running job."


@pytest.mark.long
@pytest.mark.once
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("mutation", "flags", "expected"),
    [
        ("fencing", ["--only", "freeze"], "FAILED job not completed exactly once"),
        ("recovery", ["--only", "kill_host", "--timeout", 6], "FAILED job stuck running"),
    ],
)
def test_stress_mutated_worker_fails(stress, mutation, flags, expected):
    exit_code, output = stress("--mutation", mutation, "--jobs", 0, "--faults", 1, *flags)

    assert exit_code == 1 and expected in output, output
