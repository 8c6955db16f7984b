"""The subcommands of `manage.py flowq`. Each module has a `register` function, called here in help order."""

from django_flowq.management.parser import CommandGroup
from django_flowq.management.subcommands import (
    api_keys,
    dlq,
    doctor,
    enqueue,
    erase,
    jobs,
    limits,
    maintenance,
    queues,
    rotate_keys,
    schedules,
    send,
    tasks,
    worker,
)


def register(commands: CommandGroup) -> None:
    for module in (
        queues,
        doctor,
        tasks,
        enqueue,
        jobs,
        send,
        dlq,
        schedules,
        limits,
        maintenance,
        rotate_keys,
        erase,
        api_keys,
        worker,
    ):
        module.register(commands)
