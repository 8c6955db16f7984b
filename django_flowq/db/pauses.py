"""The pause filter, for claims, depth queries and `limits.pause`.

A Pause row whose `tenant` is NULL pauses its whole queue. Any other pauses one tenant in that queue.
"""

from django.db.models import Q

IS_JOB_PAUSED_SQL = """queue_name IN (SELECT queue_name FROM flowq_pause WHERE tenant IS NULL)
    OR tenant IN (SELECT tenant FROM flowq_pause WHERE tenant IS NOT NULL)
      AND (queue_name, tenant) IN (SELECT queue_name, tenant FROM flowq_pause WHERE tenant IS NOT NULL)"""
"""For a statement that reads the jobs of many queues. Each subquery runs once."""


def build_queue_unpaused_sql(queue_name: str) -> str:
    """Return the condition that the queue is not paused as a whole. `queue_name` is a placeholder."""
    return f"NOT EXISTS (SELECT 1 FROM flowq_pause WHERE queue_name = {queue_name} AND tenant IS NULL)"


def build_tenant_unpaused_sql(queue_name: str) -> str:
    """Return the condition that a job's tenant is not paused in the queue. `queue_name` is a placeholder."""
    return (
        f"tenant NOT IN (SELECT tenant FROM flowq_pause WHERE queue_name = {queue_name} "
        "AND tenant IS NOT NULL)"
    )


def build_pause_filter(queue_name: str, tenant: str) -> Q:
    """Return the filter for the Pause rows that apply to a job of `queue_name` and `tenant`."""
    return Q(queue_name=queue_name) & (Q(tenant=None) | Q(tenant=tenant))
