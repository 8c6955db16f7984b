"""Recovery against a lease that is renewed at the same time."""

import os
from datetime import timedelta

import pytest

from django_flowq import Job
from django_flowq.db import clock, database
from django_flowq.jobs import claim, leases
from tests.worker import tasks
from tests.worker.support import PARTITION, create_claim_scope


@pytest.mark.parametrize(("is_renewed", "expected_status"), [(True, "running"), (False, "pending")])
def test_recover_after_expiry_keeps_only_a_renewed_lease(db, configure, is_renewed, expected_status):
    configure(LEASE=0.1)
    scope, job = create_claim_scope(), tasks.noop.enqueue()
    claim.claim_jobs(PARTITION, scope, 1)
    with clock.restore_offset():
        clock.advance_to(clock.now() + timedelta(hours=1))
        assert leases.get_expired_owners() == [scope.owner]
        if is_renewed:
            database.get_backend().extend_leases([scope.owner.id], clock.now() + timedelta(hours=1))

        assert leases.recover_lease(scope.owner)

        assert Job.objects.get(id=job.id).status == expected_status
        assert len(leases.get_active_leases()) == is_renewed


@pytest.mark.sqlite
def test_renew_while_writing_its_file_never_appears_expired(db, monkeypatch):
    owner, set_times, expired_owners = create_claim_scope().owner, os.utime, []

    def check_and_set_times(*args):
        expired_owners.extend(leases.get_expired_owners())
        set_times(*args)

    monkeypatch.setattr(os, "utime", check_and_set_times)
    with clock.restore_offset():
        clock.advance_to(clock.now() + timedelta(seconds=1))
        assert leases.renew_leases([owner.id]) == leases.renew_leases([owner.id]) == set()
    assert expired_owners == []
