from django_flowq import task
from django_flowq.management.console import ExitCode
from django_flowq.testing import drain


@task(takes_context=True)
def collect(context):
    return [context.wait_for_message(f"wait {index}", topic="vote") for index in range(3)]


def test_send_with_repeated_key_delivers_once(run_command):
    job = collect.using(tenant="acme").enqueue()
    drain()
    for expected in ("Sent the message", "Nothing was sent"):
        result = run_command(
            "send", job.id, "vote", "false", "--idempotency-key", "first", "--tenant", "acme"
        )
        assert (result.code, expected in result.out) == (0, True)
    run_command("send", job.id, "vote", "-", stdin=b'{"plan": "gold"}')
    run_command("send", job.id, "vote")
    assert [finished.return_value for finished in drain()] == [[False, {"plan": "gold"}, None]]
    result = run_command("send", job.id, "vote")
    assert (result.code, "is completed" in result.err) == (ExitCode.FAILURE, True)


def test_send_with_bad_input_stores_nothing(run_command):
    job = collect.using(tenant="acme").enqueue()
    assert run_command("send", job.id, "vote", "False").code == ExitCode.BAD_INPUT
    assert run_command("send", "42", "vote").code == ExitCode.BAD_INPUT
    assert run_command("send", job.id, "vote", "--tenant", "other").code == ExitCode.NOT_FOUND
    assert not job.messages.exists()
