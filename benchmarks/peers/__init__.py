"""Other queues, each with the best settings found for it."""

import re


def read_program_rate(bench, module, *args, **options):
    """Run a program that prints "rate N", and return N."""
    with bench.run_program("-m", module, *args, **options) as program:
        program.wait_for_output("rate ", timeout=300)
        return float(re.search(r"^rate (\S+)", program.output, re.MULTILINE)[1])


def measure_procrastinate(bench, task, count):
    return max(
        read_program_rate(bench, f"{__name__}.procrastinate_worker", task, count, slots) for slots in (4, 16)
    )


def measure_tasks_db(bench, task, count, **options):
    return read_program_rate(bench, f"{__name__}.tasks_db_worker", task, count, **options)


def measure_celery(bench, count):
    return read_program_rate(bench, f"{__name__}.celery_worker", count)
