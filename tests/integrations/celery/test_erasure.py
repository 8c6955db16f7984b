"""Erasure of what the Celery integration stores besides jobs."""

from celery import chord

from django_flowq import erase_tenant, tenant_scope
from django_flowq.testing import drain
from tests.integrations.celery.project.tasks import echo
from tests.tenants.test_erasure import SECRET, TENANT, dump_database


def test_erase_tenant_removes_results_chords_and_revocations(transactional_db):
    kept = echo.delay("kept")
    with tenant_scope(TENANT):
        finished, revoked = echo.delay(SECRET), echo.apply_async([SECRET], countdown=3600)
        joined = chord([echo.s(SECRET), echo.s(SECRET).set(countdown=3600)], echo.s()).delay()
    revoked.revoke()
    drain(raise_errors=True)
    erase_tenant(TENANT)
    dump = dump_database()
    traces = [TENANT, SECRET, finished.id, revoked.id, joined.id]
    # A dump shows binary columns in hexadecimal.
    assert [trace for trace in traces if trace in dump or trace.encode().hex() in dump.lower()] == []
    assert kept.get() == "kept"
