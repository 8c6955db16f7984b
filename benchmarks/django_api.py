"""A task for Django's own API. Import it only once TASKS names the backend."""

from django.tasks import task


@task
def noop(n):
    pass
