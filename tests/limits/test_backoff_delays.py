"""Backoff as a list of delays."""

from datetime import timedelta

import pytest

from django_flowq import Backoff, InvalidOption, Job, task
from django_flowq.testing import drain
from django_flowq.workflows import specs

DELAYS = [600, timedelta(minutes=1), 7_200]


@pytest.fixture
def work():
    @task(name=f"{__name__}.work", backoff=DELAYS, max_attempts=5)
    def work() -> None:
        raise ConnectionError

    return work


def test_retries_use_each_delay_and_repeat_the_last(work, worker, advance_clock):
    work.enqueue()
    for delay in (600, 60, 7_200, 7_200):
        worker.run(worker.claim())
        advance_clock(delay - 30)
        assert worker.claim() == []
        advance_clock(31)
    assert [job.status for job in drain()] == ["failed"]


def test_jobs_steps_and_schedules_store_the_delays_apart_from_the_fields_of_0_1_2(work, db):
    expected, fields = Backoff.from_delays(DELAYS), ["exponential", 600, 7_200, 0]
    job = Job.objects.get(id=work.enqueue().id)
    assert (job.backoff, job.traits["backoff"]) == (expected, fields)
    spec = specs.build_task_spec(work)
    assert (specs.restore_task(spec, "").options["backoff"], list(spec.backoff)) == (expected, fields)
    schedule = work.schedule("hourly", every=3_600, backoff=DELAYS)
    schedule.refresh_from_db()
    assert (schedule.job_options["backoff"], schedule.options["backoff"]) == (expected, fields)


@pytest.mark.parametrize("delays", [[], [1] * 101, [-1], ["soon"]])
def test_using_with_invalid_delays_raises(work, delays):
    with pytest.raises(InvalidOption, match="backoff"):
        work.using(backoff=delays)
