import json

from django_flowq.db import sizes
from django_flowq.jobs import redaction
from django_flowq.testing import drain
from tests.monitoring.tasks import decline, flake, note


def test_print_json_lists_over_byte_limit_loads_them_in_pages(run_command, monkeypatch):
    for name in "abc":
        note.schedule(name, cron="0 0 1 1 *", payload={"text": name})
        decline.enqueue()
    job = flake.enqueue()
    drain(advance=True)
    page_lengths, redact_rows = [], redaction.redact_rows

    def record_page(rows):
        if isinstance(rows, list):
            page_lengths.append(len(rows))
        return redact_rows(rows)

    monkeypatch.setattr(redaction, "redact_rows", record_page)
    monkeypatch.setattr(sizes, "MAX_BYTES", 1)
    schedules, dead_letters, job_output = results = [
        run_command(*arguments, "--json")
        for arguments in (["schedules"], ["dlq", "list", "--limit", 3], ["show", job.id])
    ]

    assert [schedule["payload"]["text"] for schedule in schedules.data] == ["a", "b", "c"]
    assert len(dead_letters.data) == 3
    assert [attempt["number"] for attempt in job_output.data["attempts"]] == [1, 2]
    assert set(page_lengths) == {1}
    assert all(result.out == f"{json.dumps(result.data, indent=2)}\n" for result in results)
