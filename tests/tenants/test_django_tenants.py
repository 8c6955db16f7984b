"""FLOWQ["DJANGO_TENANTS"] with the real package, which needs a project and a process of its own."""

import pytest
from django.db import connection

from tests.support.processes import Program, build_environment


@pytest.mark.long
@pytest.mark.postgres
def test_jobs_workflows_and_schedules_run_in_schema_of_their_tenant(transactional_db, tmp_path):
    environment = build_environment() | {"DJANGO_SETTINGS_MODULE": "tests.tenants.schemas.settings"}
    program = Program(["-m", "tests.tenants.schemas.scenario"], tmp_path / "scenario.log", environment)
    try:
        assert program.wait(100) == 0, program.output
    finally:
        program.kill()
        connection.cursor().execute(
            "DROP SCHEMA IF EXISTS acme, globex CASCADE; DROP TABLE IF EXISTS customers_customer"
        )
