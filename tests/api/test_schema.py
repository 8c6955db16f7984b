"""Schemathesis, seeded and bounded, against our own OpenAPI document."""

import re
from collections import Counter
from xml.etree import ElementTree

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from django_flowq import Flow
from django_flowq.jobs import remote_leases
from django_flowq.models import DeadLetter
from django_flowq.testing import drain
from tests.api import tasks
from tests.api.support import build_auth_header, create_token

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
EXAMPLES = 6


def create_rows():
    """Create finished rows, so that their streams end, and return their ids and a lease token."""
    tasks.refuse.enqueue()
    workflow = Flow("w").step("a", tasks.echo, rollback=tasks.echo).step("b", tasks.refuse, after="a").start()
    drain()
    tasks.resize.enqueue()
    ((job, token),) = remote_leases.lease_jobs("images", worker="w")
    remote_leases.complete_job(job.id, token, [1], worker="w")
    schedule = tasks.echo.schedule("s", every=1.5)
    ids = {
        "jobs": job.id,
        "workflows": workflow.id,
        "cron": schedule.id,
        "dlq": DeadLetter.objects.first().id,
    }
    return ids, token


def substitute_valid_values(case, ids, lease_token):
    """Substitute real ids and names, because random ones would all fail validation."""
    if "id" in (case.path_parameters or {}):
        case.path_parameters["id"] = str(ids[case.path.split("/")[3]])
    if case.query:
        case.query = {name: value for name, value in case.query.items() if name in ("limit", "include_total")}
    waiting = [case.body]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            real = {"task_name": "api.echo", "lease_token": lease_token}
            part.update({name: value for name, value in real.items() if name in part})
        waiting += part.values() if isinstance(part, dict) else part if isinstance(part, list) else []


# Input that violates the schema is rejected before any query.
@pytest.mark.long
@pytest.mark.parametrize(
    "mode", [GenerationMode.POSITIVE, pytest.param(GenerationMode.NEGATIVE, marks=pytest.mark.once)]
)
def test_fuzz_routes_causes_no_server_error_or_schema_violation(server, mode):
    schema = schemathesis.openapi.from_url(f"{server.mount}/openapi.json", timeout=30)
    schema.validate()
    ids, lease_token = create_rows()
    keys = {
        is_worker: create_token(None, "worker" if is_worker else "read_write") for is_worker in (True, False)
    }
    operations = [entry.ok() for entry in schema.get_all_operations()]
    successes = Counter()

    def fuzz(operation):
        @settings(max_examples=EXAMPLES, phases=[Phase.generate])
        @given(operation.as_strategy(mode), st.booleans())
        def run(case, is_raw):
            if not is_raw:
                substitute_valid_values(case, ids, lease_token)
            if isinstance(case.body, dict) and case.body.get("wait_secs"):
                case.body["wait_secs"] = 0
            response = case.call(headers=build_auth_header(keys["Workers" in operation.tags]), timeout=30)
            case.validate_response(response, checks=CHECKS)
            successes[operation.label] += response.status_code < 300

        run()

    # Streams first, before a retry sets the workflow running again, and deleting last.
    for operation in sorted(operations, key=lambda entry: ("get", "post", "delete").index(entry.method)):
        if mode == GenerationMode.POSITIVE or operation.query or operation.body:
            fuzz(operation)
    if mode == GenerationMode.POSITIVE:
        assert len(+successes) >= 0.8 * len(operations), successes


@pytest.mark.once
def test_swagger_ui_loads_only_local_assets(client):
    page = client.get("/flowq/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) == 4 and "<script>" not in page
    assert all(client.get(f"/flowq/{link}").status_code == 200 for link in links)
    stylesheet = client.get("/flowq/docs/swagger-ui.css").text
    images = [client.get(f"/flowq/docs/{name}") for name in re.findall(r"url\((.*?)\)", stylesheet)]
    assert {image.status_code for image in images} == {200}
    for image in images:
        if "svg" in image["Content-Type"]:
            assert ElementTree.fromstring(image.content).tag.endswith("svg")
    assert client.get("/flowq/docs/LICENSE").status_code == 404
    assert client.get("/flowq/openapi.json").json()["servers"] == [{"url": "/flowq"}]
