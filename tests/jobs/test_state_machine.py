"""Random walks over the job lifecycle, compared after every step with a model that is a few counters."""

from dataclasses import dataclass, replace
from datetime import timedelta

import pytest
from django.db import transaction
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec import structs

from django_flowq import Attempt, Backoff, DeadLetter, Job, JobCancelled, PermanentError, Snooze
from django_flowq.db import clock
from django_flowq.db.partitions import Partition
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs import cancel, failures, finalize, leases, scheduling
from django_flowq.jobs.claim import claim_jobs, release_claims
from django_flowq.models.job import ExecutorType
from tests.jobs.tasks import echo

ERRORS = {
    "error": RuntimeError(),
    "permanent": PermanentError(),
    "snooze": Snooze(60),
    "stopped": JobCancelled(),
}


@dataclass
class JobModel:
    priority: int
    max_attempts: int
    is_due: bool = True
    is_isolated: bool = False
    status: str = "pending"
    runs: int = 0
    failures: int = 0
    losses: int = 0
    is_cancel_requested: bool = False
    dead_letter: str | None = None
    is_replayed: bool = False

    @property
    def is_waiting(self):
        return self.status in ("pending", "retrying")

    def set_waiting(self, is_due):
        self.status, self.is_due = "retrying" if self.failures else "pending", is_due

    def finalize_run(self, outcome):
        self.runs += 1
        if outcome == "complete":
            self.status = "completed"
        elif self.is_cancel_requested or outcome == "stopped":
            self.status = "cancelled"
        elif outcome == "snooze":
            self.set_waiting(is_due=False)
        elif outcome == "lost":
            self.losses += 1
            self.is_isolated |= self.losses >= 2
            self.set_waiting(is_due=True)
            if self.losses == 5:
                self.status, self.dead_letter = "failed", "worker_crashed"
        else:
            self.failures += 1
            self.set_waiting(is_due=False)
            if outcome == "permanent" or self.failures == self.max_attempts:
                self.status = "failed"
                self.dead_letter = "non_retryable" if outcome == "permanent" else "max_attempts_exceeded"


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.transaction = transaction.atomic()
        self.transaction.__enter__()
        self.jobs, self.active_claims, self.stale_claims = {}, [], []
        self.lease_owners = [self.open_lease() for _ in range(2)]

    def teardown(self):
        transaction.set_rollback(True)
        self.transaction.__exit__(None, None, None)

    def open_lease(self):
        lease_owner = LeaseOwner(leases.generate_owner_id(), "model")
        leases.open_lease(lease_owner, concurrency=1, async_concurrency=1)
        return lease_owner

    def draw_choice(self, data, choices):
        return choices[data.draw(st.integers(0, len(choices) - 1))]

    @rule(priority=st.integers(0, 2), max_attempts=st.integers(1, 3), delay=st.sampled_from([None, None, 60]))
    def enqueue(self, priority, max_attempts, delay):
        task = echo.using(
            priority=priority, max_attempts=max_attempts, run_after=delay, backoff=Backoff.fixed(60)
        )
        self.jobs[task.enqueue().id] = JobModel(priority, max_attempts, is_due=delay is None)

    @rule(worker=st.integers(0, 1), limit=st.integers(1, 3))
    def claim(self, worker, limit):
        for executor_type in (ExecutorType.THREAD, ExecutorType.ISOLATED):
            due = [job for job in self.jobs.values() if job.is_waiting and job.is_due]
            priorities = [
                job.priority for job in due if job.is_isolated == (executor_type == ExecutorType.ISOLATED)
            ]
            runs = claim_jobs(
                Partition(executor_type, "default"), ClaimScope(self.lease_owners[worker]), limit
            )
            assert [run.priority for run in runs] == sorted(priorities, reverse=True)[:limit]
            for run in runs:
                assert self.jobs[run.id].is_waiting and self.jobs[run.id].is_due
                self.jobs[run.id].status = "running"
                self.active_claims.append((self.lease_owners[worker], run))

    @precondition(lambda self: self.active_claims)
    @rule(data=st.data(), outcome=st.sampled_from(["complete", "error", "error", *ERRORS, "release"]))
    def finalize_run(self, data, outcome):
        lease_owner, run = claim = self.draw_choice(data, self.active_claims)
        self.active_claims.remove(claim)
        if outcome == "release":
            release_claims(lease_owner, [run])
            self.jobs[run.id].set_waiting(is_due=True)
            return
        run.failure = failures.build_failure(ERRORS[outcome], None) if outcome in ERRORS else None
        assert finalize.finalize_jobs(lease_owner, [run]) == []
        self.jobs[run.id].finalize_run(outcome)
        self.stale_claims.append(claim)

    @precondition(lambda self: self.stale_claims)
    @rule(data=st.data(), fails=st.booleans())
    def report_stale_outcome(self, data, fails):
        lease_owner, run = self.draw_choice(data, self.stale_claims)
        run = structs.replace(run, failure=failures.build_failure(PermanentError(), None) if fails else None)
        assert finalize.finalize_jobs(lease_owner, [run]) == [run]

    @precondition(lambda self: self.active_claims)
    @rule(worker=st.integers(0, 1))
    def lose_worker(self, worker):
        lost, self.lease_owners[worker] = self.lease_owners[worker], self.open_lease()
        assert leases.release_lease(lost)
        for claim in [claim for claim in self.active_claims if claim[0] == lost]:
            self.active_claims.remove(claim)
            self.stale_claims.append(claim)
            self.jobs[claim[1].id].finalize_run("lost")
        assert claim_jobs(Partition(ExecutorType.THREAD, "default"), ClaimScope(lost), 5) == []

    @precondition(lambda self: self.jobs)
    @rule(data=st.data())
    def cancel(self, data):
        job_id = self.draw_choice(data, list(self.jobs))
        job = self.jobs[job_id]
        assert Job.objects.get(id=job_id).cancel() == (job.is_waiting or job.status == "running")
        job.is_cancel_requested = job.status == "running"
        if job.is_waiting:
            job.status = "cancelled"

    @rule()
    def advance_clock(self):
        later = clock.now() + timedelta(days=1)
        scheduling.promote_jobs(later)
        cancel.process_requests(later)
        for job in self.jobs.values():
            job.is_due = True
            if job.is_waiting and job.is_cancel_requested:
                job.status = "cancelled"

    @precondition(lambda self: any(job.dead_letter for job in self.jobs.values()))
    @rule()
    def replay(self):
        failed_jobs = {
            job_id: job for job_id, job in self.jobs.items() if job.dead_letter and not job.is_replayed
        }
        assert DeadLetter.objects.replay() == len(failed_jobs)
        for job_id, job in failed_jobs.items():
            self.jobs[job_id] = replace(job, is_replayed=True)
            self.jobs[DeadLetter.objects.get(job=job_id).replay_job_id] = JobModel(
                job.priority, job.max_attempts, is_isolated=job.is_isolated
            )

    @invariant()
    def assert_database_matches_model(self):
        stored = Job.objects.values_list("id", "status", "runs", "failures", "losses", "dead_letter__reason")
        assert {row[0]: row[1:] for row in stored} == {
            job_id: (job.status, job.runs, job.failures, job.losses, job.dead_letter)
            for job_id, job in self.jobs.items()
        }
        assert Attempt.objects.count() == sum(job.runs for job in self.jobs.values())


@pytest.mark.long
@pytest.mark.django_db
def test_transitions_in_random_order_match_model():
    run_state_machine_as_test(Lifecycle, settings=settings(max_examples=40, stateful_step_count=50))
