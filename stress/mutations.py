"""Patches that each break one promise, to verify that the checker detects the violation."""

from unittest.mock import patch

lazy from django_flowq.db.backends.postgresql import outcomes as postgresql_outcomes
lazy from django_flowq.db.backends.sqlite import outcomes as sqlite_outcomes
lazy from django_flowq.db.queries.finalize import IS_OWNED_SQL


def disable_fencing():
    """Remove the ownership check from every SQL constant with which a backend writes outcomes."""
    for module in (postgresql_outcomes, sqlite_outcomes):
        for name, value in list(vars(module).items()):
            if isinstance(value, str) and IS_OWNED_SQL in value:
                setattr(module, name, value.replace(IS_OWNED_SQL, "TRUE"))


def disable_recovery():
    patch("django_flowq.jobs.leases.get_expired_owners", list).start()


KINDS = {"fencing": disable_fencing, "recovery": disable_recovery}
