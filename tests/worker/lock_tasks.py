from django.db import connection

from django_flowq import Breaker, PermanentError, Unique, task
from tests.support.file_barrier import FileBarrier


@task(unique=Unique(key=lambda **arguments: "one"))
def alert(letter=None):
    pass


@task(on_dead_letter=alert)
def fail_with_hook():
    raise PermanentError("declined")


@task(breaker=Breaker("locked", failure_threshold=1, reset_timeout=3600), max_attempts=1)
def call_service(should_fail: bool = False):
    if should_fail:
        raise ConnectionError


@task(atomic=True)
def return_item_atomically(item: int, barrier: str):
    FileBarrier(barrier).arrive_and_wait()
    return item


@task
def return_item(item: int):
    return item


@task(max_attempts=1)
def run_query(seconds: float = 0, barrier: str | None = None):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(%s)", [seconds])
    if barrier:
        FileBarrier(barrier).arrive_and_wait()


@task(breaker=Breaker("unlocked"))
def call_other_service():
    pass
