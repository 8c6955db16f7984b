import os
import signal
import threading
import time
from pathlib import Path

import sentry_sdk
import structlog
from celery import Task, shared_task, signals
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from django.db import connection, transaction
from sentry_sdk.integrations.celery import CeleryIntegration

from django_flowq import Concurrency, Unique

calls = []


def append_line(path, text):
    with Path(path).open("a") as file:
        print(text, file=file)


@shared_task(name="add")
def add(x, y):
    return x + y


@shared_task(name="total")
def total(numbers):
    calls.append(numbers)
    return sum(numbers)


@shared_task(name="echo")
def echo(value):
    return value


@shared_task(name="divide")
def divide(x, y):
    return x / y


@shared_task(name="record_error")
def record_error(request, exc, traceback):
    calls.append(type(exc).__name__)


@shared_task(name="count_down", bind=True, max_retries=2)
def count_down(self, remaining):
    if remaining:
        raise self.retry(args=[remaining - 1], countdown=30, exc=ValueError(f"{remaining} left"))
    return self.request.retries


@shared_task(name="retry_silently", bind=True, max_retries=2)
def retry_silently(self):
    calls.append(self.request.retries)
    self.retry(throw=False, countdown=0)


@shared_task(name="autoretry", autoretry_for=[KeyError], retry_backoff=10, retry_jitter=False, max_retries=2)
def autoretry():
    raise KeyError("missing")


@shared_task(name="ignore", bind=True)
def ignore(self):
    self.update_state(state="CUSTOM", meta={"step": 1})
    raise Ignore


@shared_task(name="reject", bind=True, acks_late=True)
def reject(self, requeue):
    if not self.request.delivery_info["redelivered"]:
        raise Reject("not now", requeue=requeue)
    return "redelivered"


@shared_task(name="replace_with_sum", bind=True)
def replace_with_sum(self, count):
    return self.replace(add.chunks([(n, n) for n in range(count)], count).group() | echo.s())


class RecordingTask(Task):
    def __call__(self, *args, **kwargs):
        calls.append("call")
        return super().__call__(*args, **kwargs)

    def before_start(self, *_):
        calls.append("before_start")

    def on_success(self, value, task_id, *_):
        calls.append(self.AsyncResult(task_id).state)

    def after_return(self, *_):
        calls.append("after_return")


@shared_task(name="with_hooks", base=RecordingTask, bind=True)
def with_hooks(self):
    return self.request.id


@shared_task(name="throttled", rate_limit="2/m")
def throttled():
    pass


@shared_task(
    name="sync_account",
    flowq={"concurrency": Concurrency(1, key="account"), "unique": Unique(), "tenant": "account"},
)
def sync_account(account, page=1):
    return page


@shared_task(name="describe_process")
def describe_process():
    connection.ensure_connection()
    return threading.current_thread() is threading.main_thread(), id(connection.connection), calls


@shared_task(name="sleep", bind=True)
def sleep(self, seconds):
    try:
        with transaction.atomic() if connection.vendor == "postgresql" else threading.Lock():
            self.update_state(state="SLEEPING")
            time.sleep(seconds)
    except SoftTimeLimitExceeded:
        return "soft limit"


@shared_task(name="write_line")
def write_line(path, text):
    append_line(path, text)
    if text == "crash":
        os.kill(os.getpid(), signal.SIGKILL)


@shared_task(name="crash_once", acks_late=True)
def crash_once(path):
    if not Path(path).exists():
        Path(path).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return 1


@shared_task(name="get_log_context")
def get_log_context():
    return structlog.contextvars.get_contextvars()


@signals.worker_process_init.connect
def record_process_init(**_):
    calls.append("worker_process_init")


@signals.celeryd_init.connect
def initialize_sentry(conf, **_):
    if path := conf.get("sentry_path"):

        def write_event(event, hint):
            append_line(path, f"{event.get('transaction')} {'celery-job' in event.get('extra', {})}")

        sentry_sdk.init(
            "http://key@127.0.0.1/1",
            integrations=[CeleryIntegration()],
            auto_enabling_integrations=False,
            before_send=write_event,
            auto_session_tracking=False,
            send_client_reports=False,
        )
