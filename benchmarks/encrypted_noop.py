"""Not autodiscovered, because the other scenarios have no encryption key and would fail the system checks."""

from django_flowq import task


@task(encrypted=True)
def encrypted_noop(n: int = 0) -> None:
    pass
