"""Code written for django.tasks alone. No autodiscovery finds this module."""

import asyncio
import os

from django.tasks import task

from tests.app.models import Entry


class Refused(Exception):
    pass


@task
def echo(*args, **kwargs):
    return args, kwargs


@task(priority=5)
def note(label):
    Entry.objects.create(label=label)


@task
async def double(number):
    await asyncio.sleep(0)
    return number * 2


@task(takes_context=True)
def introspect(context, succeed_at=1):
    if context.attempt < succeed_at:
        raise Refused(f"attempt {context.attempt}")
    result = context.task_result
    return [result.id, result.status, context.attempt, result.task.priority, bool(result.started_at)]


@task(takes_context=True)
async def aintrospect(context):
    return [context.task_result.id, context.attempt]


@task
def divide(by):
    return 1 / by


@task
def unstorable():
    return {1, 2}


@task
def process_id():
    return os.getpid()
