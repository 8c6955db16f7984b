from django_flowq import remote_task, task


@task(name="exposed", expose=True)
def exposed(n: int = 0) -> None:
    pass


remote = remote_task("elsewhere", queue_name="remote", expose=True)
