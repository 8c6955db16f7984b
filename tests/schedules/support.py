from django_flowq import maintenance
from django_flowq.maintenance import SCHEDULE_TASKS
from django_flowq.models import Job
from django_flowq.validators import to_utc


def format_utc(timestamp):
    return f"{to_utc(timestamp):%Y-%m-%d %H:%M:%S}"


def dispatch_schedules():
    """Run the maintenance tasks of schedules, and no job."""
    while True:
        now, due, _ = maintenance.get_due_tasks(SCHEDULE_TASKS)
        if not sum(maintenance_task.run(now) for maintenance_task in due):
            return


def get_occurrences(**filters):
    return sorted(map(format_utc, Job.objects.filter(**filters).values_list("scheduled_for", flat=True)))


def get_writes(queries):
    return [query["sql"] for query in queries if not query["sql"].startswith("SELECT")]
