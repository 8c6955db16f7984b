from datetime import timedelta
from uuid import uuid4

import pytest
from django.core.management import BaseCommand, call_command

from django_flowq import Flow
from django_flowq.db import clock
from django_flowq.jobs import replay
from django_flowq.management.commands import flowq
from django_flowq.models import ApiKey, DeadLetter, Job, Pause
from django_flowq.testing import drain
from django_flowq.validators import to_utc
from tests.app.models import Entry
from tests.monitoring.tasks import charge, decline, flake, note, tokenize

CARD = "4242424242424242"


def test_status_prints_table_and_json(run_command):
    assert "No worker is running" in run_command("status").out
    note.using(queue_name="mail", tenant="acme").enqueue_many({} for _ in range(1200))
    note.using(queue_name="mail", run_after=60).enqueue()
    row = run_command("status").out.splitlines()[1].split()
    assert row[:2] + row[3:] == ["mail", "1,200", "0", "1", "0", "0", "0", "no"]
    (queue,) = run_command("status", "--tenant", " acme ", "--json").data["queues"]
    assert (queue["due"], queue["scheduled"], queue["estimated"]) == (1200, 0, [])


def test_status_marks_estimates(run_command, low_exact_count_limit):
    note.enqueue_many({} for _ in range(300))
    assert "~300" in run_command("status").out


def test_tasks_lists_summaries_and_arguments(run_command):
    tasks = {task["name"]: task for task in run_command("tasks", "--json").data}
    assert tasks["ops.note"]["summary"] == "Write the text down."
    assert tasks["ops.charge"]["arguments"][0] == {"name": "card", "required": True, "sensitive": True}
    assert "entry amount [at]" in run_command("tasks").out


def test_enqueue_parses_values_by_annotation(run_command):
    entry = Entry.objects.create(label="x")
    run_command("enqueue", " OPS.Bill ", f"entry={entry.pk}", "amount=1.10", "at=None")
    run_command("enqueue", "ops.note", "text=007", "times=2")
    run_command("enqueue", "ops.note", "text=True")
    assert [job.payload for job in Job.objects.order_by("id")] == [
        {"entry": entry.pk, "amount": "1.10", "at": None},
        {"text": "007", "times": 2},
        {"text": "True"},
    ]
    assert {job.status for job in drain()} == {"completed"}


def test_parse_options_between_positionals_succeeds(run_command):
    run_command("enqueue", "ops.note", "--priority", 3, "text=a", "--tenant", "acme", "times=2")
    assert Job.objects.get(priority=3, tenant="acme").payload == {"text": "a", "times": 2}
    note.schedule("often", every=60, tenant="acme")
    assert run_command("schedules", "pause", "--tenant", "acme", "often").out == "Paused often.\n"


def test_enqueue_takes_job_options(run_command):
    arguments = [
        "enqueue",
        "ops.note",
        "--payload",
        '{"text": "a"}',
        "--queue",
        "Billing",
        "--priority",
        "-3",
    ]
    arguments += ["--run-after", "1h 30m", "--timeout", "2 min", "--tenant", "acme", "--idempotency-key", "k"]
    job = Job.objects.get(id=run_command(*arguments).out.strip())
    assert (job.queue_name, job.priority, job.timeout, job.tenant) == ("billing", -3, 120, "acme")
    assert timedelta(minutes=89) < to_utc(job.run_after) - clock.now() <= timedelta(minutes=90)
    assert run_command(*arguments, "--json").data == {
        "id": str(job.id),
        "status": "pending",
        "is_duplicate": True,
    }


@pytest.mark.parametrize(
    ("arguments", "code", "expected_error"),
    [
        (["ops.not"], 3, "Did you mean 'ops.note'?"),
        (["ops.note", "txt=a"], 2, "Did you mean 'text'"),
        (["ops.note", "times=many"], 2, "'times'"),
        (["ops.charge", CARD], 2, "NAME=VALUE"),
        (["ops.note", "--payload", "{'text': 1}"], 2, "line 1, column 2"),
        (["ops.note", "--payload", '{"text": "a", "text": "b"}'], 2, "given twice"),
        (["ops.note", "--run-after", "03/04/2099"], 2, "2099-03-04 or 2099-04-03"),
        (["ops.note", "--file", "/no/such/file"], 2, "cannot read"),
        (["ops.note", "--file", "~no-such-user/file"], 2, "cannot read"),
        (["ops.note", "--payload", "{}", "--payload", "{}"], 2, "--payload: it is given twice"),
        (["ops.bill", "--payload", '{"entry": 1, "amount": 1.123456789012345678}'], 2, "in quotes"),
        (["ops.charge", "--payload", '{"card": "********", "cents": 1}'], 2, "real value"),
        (["ops.charge", "card=********", "cents=1"], 2, "real value"),
        (["ops.note", "--file", "-"], 2, "holds no payload"),
        (["ops.note", "--wait", "soon"], 2, "--wait"),
    ],
)
def test_enqueue_with_invalid_input_fails_and_stores_nothing(run_command, arguments, code, expected_error):
    result = run_command("enqueue", *arguments)
    assert (result.code, Job.objects.count()) == (code, 0)
    assert expected_error in result.err
    assert CARD not in result.err


@pytest.mark.parametrize(
    "data",
    [
        '{"text": "é"}\n{"text": "b"}\n'.encode(),
        '\r\n{"text": "é"}\r\n\r\n{"text": "b"}'.encode("utf-8-sig"),
        '[\n  {"text": "é"},\n  {"text": "b"}\n]'.encode("utf-16"),
    ],
)
def test_enqueue_from_stdin_accepts_formats_and_encodings(run_command, data):
    ids = run_command("enqueue", "ops.note", "times=2", "--file", "-", stdin=data).out.split()
    assert [Job.objects.get(id=key).payload for key in ids] == [{"text": text, "times": 2} for text in "éb"]


def test_enqueue_file_with_invalid_line_names_it_and_stores_nothing(run_command):
    result = run_command("enqueue", "ops.note", "--file", "-", stdin=b'{"text": "a"}\n\n{"times": "x"}\n')
    assert (result.code, Job.objects.count()) == (2, 0)
    assert "line 3" in result.err


def test_show_hides_sensitive_arguments(run_command):
    job = charge.enqueue(CARD, 5)
    drain()
    dead_letter = DeadLetter.objects.get()
    spellings = [f"  {str(job.id).upper()} ", job.id.hex, str(job.id).replace("-", " "), f"#{dead_letter.id}"]
    for spelling in spellings:
        assert "ValueError: card ******** was refused" in run_command("show", spelling).out
    output = run_command("show", job.id, "--json").data
    assert (output["payload"], output["dead_letter"]["id"]) == (
        {"card": "********", "cents": 5},
        dead_letter.id,
    )
    for arguments in (["show", job.id], ["dlq", "list"], ["dlq", "summary"]):
        assert CARD not in run_command(*arguments).out + run_command(*arguments, "--json").out
    assert (run_command("show", uuid4()).code, run_command("show", "nonsense").code) == (3, 2)


def test_show_redacts_secret_in_every_field(run_command):
    job = tokenize.using(idempotency_key=f"pay-{CARD}", metadata={"for": CARD}).enqueue(CARD)
    drain()
    output = run_command("show", job.id, "--json")
    assert CARD not in output.out + run_command("show", job.id).out
    assert output.data["result"] == {"cards": ["********"]}
    assert output.data["progress"] == {"done": 1, "total": 2, "message": "Sending ********"}


def test_print_stored_text_escapes_control_characters(run_command):
    text = "a\x1b[2J\x9b31m\rb\u202e\nforged row"
    job = decline.using(queue_name="q\x9b2J").enqueue(text)
    drain()
    for arguments in (
        ["show", job.id],
        ["dlq", "list"],
        ["dlq", "summary"],
        ["status"],
        ["pause", "\x1b[2J"],
    ):
        for result in (run_command(*arguments), run_command(*arguments, "--json")):
            assert not set("\x1b\x9b\r\u202e").intersection(result.out + result.err)
    assert len(run_command("dlq", "list").out.splitlines()) == 2
    assert run_command("dlq", "list", "--json").data[0]["message"] == text


def test_show_and_cancel_accept_workflow_id(run_command):
    workflow = Flow.chain("order", charge.prepare(CARD, 1), note.prepare()).start()
    assert [step["status"] for step in run_command("show", workflow.id, "--json").data["steps"]] == [
        "running",
        "pending",
    ]
    assert run_command("cancel", workflow.id).out == "Cancelled 0 jobs and 1 workflow.\n"
    assert "cancelled" in run_command("show", workflow.id).out


def test_cancel_by_id_cancels_only_if_all_ids_exist(run_command):
    first, second, third = note.enqueue_many({} for _ in range(3))
    assert run_command("cancel", first, uuid4()).code == 3
    assert not Job.objects.filter(status="cancelled").exists()
    result = run_command(
        "cancel", "-", "--reason", "typo", stdin=f'"{first}",\r\n{second}\r\n{first}'.encode()
    )
    assert (result.code, result.out) == (0, "Cancelled 2 jobs.\n")
    assert Job.objects.get(id=first).error == "typo"
    assert run_command("cancel", first, third).code == 1
    assert Job.objects.get(id=third).status == "cancelled"


def test_cancel_by_filter_requires_confirmation(run_command):
    note.enqueue_many({} for _ in range(3))
    flake.enqueue()
    assert (run_command("cancel").code, run_command("cancel", "--task", "ops.note").code) == (2, 2)
    assert run_command("cancel", "--task", "ops.note", stdin=b"\n", terminal=True).code == 1
    assert run_command("cancel", "--task", "ops.nothing", "--yes").code == 3
    assert not Job.objects.filter(status="cancelled").exists()
    result = run_command("cancel", "--task", "ops.note", stdin=b" Yes\n", terminal=True)
    assert "cancel 3 jobs" in result.err
    assert "#] 3 of 3" in result.err
    assert [job.task_name for job in Job.objects.filter(status="pending")] == ["ops.flake"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["--queue", "billing", "--queue", "default"], "--queue: it is given twice"),
        (["--since", "1h", "--until", "2h"], "Swap them"),
        ([""], "it is empty"),
    ],
)
def test_cancel_with_ambiguous_selection_is_rejected(run_command, arguments, expected_error):
    note.enqueue()
    result = run_command("cancel", *arguments, "--yes")
    assert (result.code, Job.objects.get().status) == (2, "pending")
    assert expected_error in result.err


def test_pause_for_empty_tenant_is_labeled_in_output(run_command):
    run_command("pause", "default", "--tenant", "")
    for arguments in (["status"], ["doctor"], ["resume", "default"]):
        assert "for jobs with no tenant" in run_command(*arguments).out


def test_pause_and_resume_track_global_and_tenant_pauses(run_command):
    note.using(tenant="acme").enqueue()
    assert run_command("pause", " DEFAULT").out == "Paused default.\n"
    assert run_command("pause", "default", "--json").data["changed"] is False
    assert drain() == []
    assert run_command("resume", "default", "--tenant", "acme").code == 1
    run_command("pause", "default", "--tenant", "acme")
    assert "stays paused for acme" in run_command("resume", "default").out
    run_command("resume", "default", "--tenant", "acme")
    assert len(drain()) == 1


def test_pause_unknown_queue_requires_new_flag(run_command):
    result = run_command("pause", "defualt")
    assert (result.code, Pause.objects.count()) == (3, 0)
    assert "Did you mean 'default'?" in result.err
    assert (run_command("pause", "later", "--new").code, Pause.objects.get().queue_name) == (0, "later")
    assert run_command("pause", "Billing", "--new").out == "Paused billing.\n"


@pytest.fixture
def dead_letters(db):
    decline.enqueue_many({"message": f"order {number} is gone"} for number in range(3))
    decline.using(queue_name="mail").enqueue("mailbox full")
    charge.enqueue(CARD, 5)
    drain()
    return list(DeadLetter.objects.order_by("job_id"))


def test_dlq_list_filters(run_command, dead_letters):
    def count_listed(*arguments):
        return len(run_command("dlq", "list", "--json", *arguments).data)

    assert (count_listed(), count_listed("--limit", 2), count_listed("--queue", "MAIL")) == (5, 2, 1)
    assert (
        count_listed("--reason", "Max attempts-exceeded"),
        count_listed("--since", "1h"),
        count_listed("--until", "1h"),
    ) == (
        1,
        5,
        0,
    )
    dead_letters[0].replay()
    assert (count_listed(), count_listed("--include-replayed")) == (4, 5)


def test_dlq_replay_by_pattern_replays_its_dead_letters(run_command, dead_letters):
    assert "3 x PermanentError: order # is gone" in run_command("dlq", "summary").out
    pattern = run_command("dlq", "summary", "--json").data["patterns"][0]["id"]
    assert (run_command("dlq", "replay").code, run_command("dlq", "replay", "--pattern", pattern).code) == (
        2,
        2,
    )
    result = run_command("dlq", "replay", "--pattern", pattern, "--yes", "--json")
    assert (result.data, result.err) == ({"replayed": 3, "skipped": 0}, "")
    assert Job.objects.filter(status="pending").count() == 3


def test_dlq_replay_by_id_replays_once(run_command, dead_letters):
    jobs = run_command("dlq", "replay", dead_letters[0].id, dead_letters[1].job_id, "--json").data["jobs"]
    assert set(jobs.values()) == {str(job.id) for job in Job.objects.filter(status="pending")}
    assert (len(jobs), run_command("dlq", "replay", dead_letters[0].id).code) == (2, 1)


def test_dlq_replay_counts_dead_letters_closed_by_one_workflow_retry(run_command, monkeypatch):
    monkeypatch.setattr(replay, "_PAGE_SIZE", 1)
    flow = Flow("pair")
    for name in "ab":
        flow.step(name, decline.prepare(), on_failure="continue")
    flow.start()
    drain()
    result = run_command("dlq", "replay", "--all", "--yes", "--json")
    assert (result.code, result.data) == (0, {"replayed": 2, "skipped": 0})


def test_dlq_replay_with_correction_keeps_masked_arguments(run_command, dead_letters):
    assert run_command("dlq", "replay", dead_letters[-1].id, "--payload", '{"cent": 7}').code == 2
    assert "give one id" in run_command("dlq", "replay", "--all", "--payload", "{}").err
    run_command("dlq", "replay", dead_letters[-1].id, "--payload", '{"card": "********", "cents": 7}')
    assert Job.objects.get(status="pending").payload == {"card": CARD, "cents": 7}


def test_dlq_purge_deletes_by_id_or_all(run_command, dead_letters):
    assert (
        run_command("dlq", "purge", "1,234").code,
        run_command("dlq", "purge", dead_letters[0].id, 10**9).code,
    ) == (2, 3)
    assert run_command("dlq", "purge", "-", stdin=b"").out == "Purged 0 dead letters.\n"
    assert (
        run_command("dlq", "purge", f"{dead_letters[0].id}, {dead_letters[1].id}").out
        == "Purged 2 dead letters.\n"
    )
    assert run_command("dlq", "purge", "--all", "-y", "--json").data == {"purged": 3}
    assert not DeadLetter.objects.exists()


def test_schedules_lists_pauses_resumes_and_runs(run_command):
    schedule = charge.schedule("Nightly", cron="0 2 * * *", payload={"card": CARD, "cents": 1})
    assert "02:00" in run_command("schedules").out
    assert run_command("schedules", "--json").data[0]["payload"]["card"] == "********"
    assert run_command("schedules", "Pause", "nightly", "--json").data["paused"] is True
    assert "next run" in run_command("schedules", "resume", schedule.id).out
    assert (
        Job.objects.get(id=run_command("schedules", "run", "nightly").out.strip()).schedule_id == schedule.id
    )
    note.schedule("Nightly", every=60, tenant="acme")
    assert (
        run_command("schedules", "run", "Nightly").code,
        run_command("schedules", "run", "weekly").code,
    ) == (2, 3)


def test_prune_below_retention_requires_confirmation(run_command):
    note.enqueue()
    decline.enqueue()
    drain()
    clock.advance_to(clock.now() + timedelta(days=3))
    assert run_command("prune", "--json").data == {"deleted": 0}
    assert "needs a unit" in run_command("prune", "--older-than", "2", "--yes").err
    assert "--yes" in run_command("prune", "--older-than", "2 days").err
    assert run_command("prune", "--older-than", "2 days", "--yes", "--json").data == {"deleted": 1}
    assert Job.objects.get().status == "failed"


def test_createkey_prints_only_the_token(run_command):
    (token,) = run_command("createkey", "shop", "--tenant", "acme", "--access", "Read-Only").out.splitlines()
    key = ApiKey.objects.get()
    assert (key.name, key.tenant, key.access, token.startswith(key.hint)) == (
        "shop",
        "acme",
        "read_only",
        True,
    )
    for arguments in ([], ["--tenant", "a", "--all-tenants"], ["--all-tenants", "--access", "root"]):
        assert run_command("createkey", "other", *arguments).code == 2
    assert ApiKey.objects.count() == 1


def test_parse_django_options_after_subcommand_matches_base_command():
    base_parser = BaseCommand().create_parser("manage.py", "flowq")
    parser = flowq.Command().create_parser("manage.py", "flowq")
    arguments = ["-v", "3", "--settings", "a", "--pythonpath", "b", "--traceback"]
    arguments += ["--no-color", "--force-color", "--skip-checks"]
    expected, defaults = vars(base_parser.parse_args(arguments)), vars(base_parser.parse_args([]))
    # Fails when Django adds an option.
    assert all(expected[name] != default for name, default in defaults.items())
    for command_line in (["dlq", "list", *arguments], ["dlq", *arguments, "list"], [*arguments, "status"]):
        assert expected.items() <= vars(parser.parse_args(command_line)).items()


def test_call_command_takes_keywords(db, capsys):
    call_command("flowq", "dlq", "list", json=True)
    assert capsys.readouterr().out == "[]\n"
