"""A script for a project whose routers give our tables an alias of their own, and send reads to a replica."""

import django
from django.db import connections

lazy from django_flowq import DeadLetter, Flow, Job, Worker
lazy from django_flowq.db import leases
lazy from tests.app.models import Entry
lazy from tests.worker import tasks


class Router:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "queue" if model._meta.app_label == "django_flowq" else "default"


def main():
    django.setup()

    with Worker():
        first = tasks.write.using(idempotency_key="once").enqueue("routed")
        assert tasks.write.using(idempotency_key="once").enqueue("again").id == first.id
        for job in (first, tasks.fail_first.enqueue(), tasks.async_get_pid.using(run_after=0.1).enqueue()):
            assert job.wait(30).status == "completed", job.error
        assert Flow.chain("routed", tasks.get_pid, tasks.async_get_pid).start().wait(30).status == "completed"
        assert tasks.call_exit.enqueue().wait(30).status == "failed"
        assert DeadLetter.objects.all().replay() == 1
        spinning = tasks.spin.enqueue()
        assert spinning.cancel() and spinning.wait(30).status == "cancelled"
    assert leases.terminate_sessions(1) and connections["default"].connection is None, (
        "Next time it may be dead."
    )
    assert Entry.objects.using("default").get().label == "routed"
    assert not Job.objects.using("default").exists() and not Job.objects.using("replica").exists()


if __name__ == "__main__":
    main()
