"""A task that is declared for another backend."""

from django.tasks import task


@task(backend="immediate")
def elsewhere():
    return "ran"
