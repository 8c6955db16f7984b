"""Autodiscovery imports this, and this imports each area's `*_tasks.py`."""

import time
from importlib import import_module
from pathlib import Path

from benchmarks.models import Account
from django_flowq import Backoff, task


@task
def noop(n: int = 0) -> None:
    pass


@task
async def async_noop(n: int = 0) -> None:
    pass


@task(retention=0)
def ephemeral_noop(n: int = 0) -> None:
    pass


@task
def sleep_for(seconds: float) -> None:
    time.sleep(seconds)


@task
def accept_rows(rows: list[dict]) -> None:
    pass


@task
def accept_account(account: Account) -> None:
    pass


@task
def clock_in(sent: float) -> float:
    return time.monotonic() - sent


@task(max_attempts=3, backoff=Backoff.fixed(0))
def always_fails(n: int) -> None:
    raise ConnectionError(f"order {n} was refused")


def read_and_write(key: int) -> None:
    account = Account.objects.get(pk=key)
    account.balance += 1
    account.save()


deposit = task(name="deposit")(read_and_write)
atomic_deposit = task(name="atomic_deposit", atomic=True)(read_and_write)

for _path in sorted(Path(__file__).parent.glob("*_tasks.py")):
    import_module(f"benchmarks.{_path.stem}")
