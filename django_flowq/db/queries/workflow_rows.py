"""Workflows and steps as structs, which the workflow engine loads and writes in bulk.

Ids are hexadecimal strings, and JSON columns hold their text. A column annotated `Any` is loaded on demand,
and is UNSET until then. The structs declare only types: `build_row` takes the defaults from the model, and
rejects a struct whose fields differ from the model's.
"""

from collections.abc import Collection
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
from django.db.models import Model
from msgspec import UNSET

from django_flowq.db import database, encrypted_rows, sizes
from django_flowq.models import Step, Workflow

if TYPE_CHECKING:
    from django_flowq.db.backends.base import Backend

_MAX_PRELOADED_SPEC_BYTES = 2_000
# For each column that holds a user's value, the column of its type descriptor.
TYPES_COLUMNS = {
    "initial_context": "context_types",
    "message": "message_types",
    "payload": "payload_types",
    "result": "result_types",
}


class Row(msgspec.Struct, eq=False, gc=False):
    model: ClassVar[type[Model]]

    id: str


class WorkflowRow(Row):
    model = Workflow

    root_id: str
    parent_id: str | None
    parent_step_id: str | None
    name: str
    tenant: str
    timeout: float | None
    callbacks: str | None
    steps_total: int
    steps_unfinished: int
    steps_failed: int
    steps_busy: int
    completions: int
    failed_rollbacks: int
    retry_count: int
    watched: bool
    status: str
    ending: str | None
    stopped_by_id: str | None
    error: str | None
    encrypted: bool | None
    idempotency_key: str | None

    created_at: Any = UNSET
    finished_at: Any = UNSET
    deadline: Any = UNSET
    initial_context: Any = UNSET
    context_types: Any = UNSET
    metadata: Any = UNSET


class StepRow(Row):
    model = Step

    workflow_id: str
    root_id: str
    position: int
    name: str
    kind: str
    on_failure: str
    has_rollback: bool
    dependents: str
    blockers: int
    status: str
    open_jobs: int
    rounds: int
    owes_rollback: bool
    completion_order: int | None
    items_total: int | None
    items_completed: int
    items_failed: int
    child_id: str | None
    rolls_back_before_id: str | None
    error: str | None
    rollback_error: str | None

    spec: Any = UNSET
    job_id: Any = UNSET
    started_at: Any = UNSET
    finished_at: Any = UNSET
    deadline: Any = UNSET
    result: Any = UNSET
    result_types: Any = UNSET
    message: Any = UNSET
    message_types: Any = UNSET


class FinishedJob(NamedTuple):
    id: str
    step_id: str
    root_id: str | None
    item_index: int | None
    status: str
    # None if large, and for a fan-out's jobs, whose results are loaded together when the last one finishes.
    result: str | None
    result_types: str | None
    error: str | None


class StepJob(NamedTuple):
    id: str
    step_id: str
    item_index: int | None
    status: str
    traits: str | None
    result_size: int
    payload_size: int


def build_row[R: Row](row_type: type[R], **values: Any) -> R:
    """Return a new row with `values`, and the model's defaults for the other columns."""
    return row_type(**_get_model_defaults(row_type) | values)


@cache
def _get_model_defaults(row_type: type[Row]) -> dict[str, Any]:
    fields = {field.attname: field for field in row_type.model._meta.concrete_fields}
    if mismatched := fields.keys() ^ set(row_type.__struct_fields__):
        raise TypeError(f"{row_type.__name__} and its model differ in the fields {sorted(mismatched)}.")
    defaults = {
        name: field.get_default()
        for name in _get_eager_columns(row_type)
        if (field := fields[name]).null or (field.has_default() and not callable(field.default))
    }
    # Converts a member of a Choices enum to its value.
    builtin_defaults: dict[str, Any] = msgspec.to_builtins(defaults)
    return builtin_defaults


@cache
def _get_eager_columns(row_type: type[Row]) -> tuple[str, ...]:
    return tuple(field.name for field in msgspec.structs.fields(row_type) if field.type is not Any)


def encrypt_row[R: Row](row: R) -> R:
    """Return a copy of a new `row` of an encrypted workflow, as it must be stored."""
    return msgspec.structs.replace(
        row, **encrypted_rows.encrypt_columns(row.model, msgspec.structs.asdict(row))
    )


def get_step_id(workflow_id: str, position: int) -> str:
    return f"{int(workflow_id, 16) + 1 + position:032x}"


def load_rows[R: Row](
    row_type: type[R], keys: Collection[str], *, by: str = "id", lock: bool = False, skip_locked: bool = False
) -> list[R]:
    """Load the rows whose column `by` is in `keys`, without on-demand columns. It locks in order of id."""
    lock_sql = database.get_backend().build_row_lock_sql(skip_locked) if lock else ""
    columns = _get_eager_columns(row_type)
    if row_type is StepRow:
        # Saves a statement for a step that is about to start. A stored spec is never NULL.
        is_small = f"{sizes.build_size_sql('spec')} < {_MAX_PRELOADED_SPEC_BYTES}"
        columns += (f"CASE WHEN blockers = 1 AND {is_small} THEN spec END",)
    suffix = lock_sql and f"ORDER BY stored.id {lock_sql}"
    return [row_type(*row) for row in _select_rows(row_type.model._meta.db_table, columns, by, keys, suffix)]


def is_unread(row: Row, column: str) -> bool:
    """Whether the on-demand `column` of `row` has not been loaded."""
    return (value := getattr(row, column)) is UNSET or (value is None and column == "spec")


def read_columns(
    row_type: type[Row], columns: tuple[str, ...], keys: Collection[str], by: str = "id"
) -> list[Any]:
    """Return `columns`, which may be SQL expressions, of the rows whose column `by` is in `keys`."""
    return _select_rows(row_type.model._meta.db_table, columns, by, keys)


def read_if_small(row_type: type[Row], column: str, keys: Collection[str], max_size: int) -> list[Any]:
    """Return the id and `add_types_column(column)` of the rows where those have at most `max_size` bytes."""
    condition = f"AND {_build_value_size_sql(column)} <= {max_size:d}"
    return _select_rows(
        row_type.model._meta.db_table, ("id", *add_types_column(column)), "id", keys, condition
    )


def get_column_sizes(model: type[Model], column: str, by: str, keys: Collection[str]) -> dict[str, int]:
    """Return the total bytes of `column` for each of `keys` in the column `by`, without loading values."""
    columns = (by, f"sum({_build_value_size_sql(column)})")
    return dict(_select_rows(model._meta.db_table, columns, by, keys, f"GROUP BY stored.{by}"))


def add_types_column(column: str) -> tuple[str, ...]:
    """Return `column`, followed by the column of its type descriptor if it has one."""
    return (column, TYPES_COLUMNS[column]) if column in TYPES_COLUMNS else (column,)


def _build_value_size_sql(column: str) -> str:
    return sizes.build_size_sql(*add_types_column(column))


def get_finished_jobs(job_ids: Collection[str], max_size: int) -> list[FinishedJob]:
    """Return the jobs in the order in which they finished. A result over `max_size` bytes is omitted."""
    root_hex = database.get_backend().build_hex_sql("root_id")
    root_id = f"(SELECT {root_hex} FROM flowq_step step WHERE step.id = stored.step_id)"
    is_included = f"item_index IS NULL AND {_build_value_size_sql('result')} <= {max_size:d}"
    result = [
        f"CASE WHEN {is_included} THEN {sql} END" for sql in ("coalesce(result, 'null')", "result_types")
    ]
    columns = ("id", "step_id", root_id, "item_index", "status", *result, "error")
    rows = _select_rows("flowq_job", columns, "id", job_ids, "ORDER BY finished_at, stored.id")
    return list(map(FinishedJob._make, rows))


def get_step_jobs(step_ids: Collection[str]) -> list[StepJob]:
    """Return every job that the steps have created."""
    columns = (*StepJob._fields[:-2], _build_value_size_sql("result"), _build_value_size_sql("payload"))
    return list(map(StepJob._make, _select_rows("flowq_job", columns, "step_id", step_ids)))


def read_jobs(columns: tuple[str, ...], job_ids: Collection[str]) -> list[Any]:
    return _select_rows("flowq_job", columns, "id", job_ids)


def _select_rows(
    table: str, columns: tuple[str, ...], key_column: str, keys: Collection[str], suffix: str = ""
) -> list[Any]:
    if not keys:
        return []
    backend = database.get_backend()
    condition = backend.build_in_sql(f"stored.{key_column}", "%s", "uuid")
    sql = f"SELECT {_build_select_list(columns, backend)} FROM {table} stored WHERE {condition} {suffix}"
    return encrypted_rows.decrypt_rows(database.fetch_all(sql, [backend.encode_list(keys)]), columns)


@lru_cache(maxsize=256)
def _build_select_list(columns: tuple[str, ...], backend: Backend) -> str:
    return ", ".join(
        backend.build_hex_sql(name) if name == "id" or name.endswith("_id") else name for name in columns
    )
