"""Plant a secret in every field that can hold one, then read through every interface."""

import io

import pytest
from django.core.management import call_command
from django.test import Client

from django_flowq import Flow, PermanentError, Ref, task, testing
from django_flowq.api.schemas import jobs, workflows
from django_flowq.api.viewsets import FlowqViewSet
from django_flowq.models import DeadLetter, Job, Overview, Schedule, Workflow
from django_flowq.tasks import redaction, registry
from tests.admin.console import Console, get_admin_url
from tests.api.support import Api, build_auth_header, read_first_message
from tests.api.tasks import transcode

MARKER = "s3cr3t"


def build_secret(label):
    return f"{MARKER}-{label}"


@task(name="sweep.report")
def report(letter: DeadLetter) -> dict:
    return letter.job.payload


@task(name="sweep.summarize")
def summarize(workflow: Workflow) -> dict:
    return workflow.context


@task(name="sweep.charge", sensitive=["card"], takes_context=True, on_dead_letter=report)
def charge(context, card: str, note: str = "", fails: bool = False) -> dict:
    context.checkpoint(f"charge {card}", lambda: card)
    context.progress(1, 2, f"charging {card}")
    if fails:
        raise PermanentError(f"{card} was declined")
    return {"card": card, card: [f"charged {card}"]}


@task(name="sweep.charge_item", sensitive=["item"])
def charge_item(item: str | dict) -> str:
    return f"charged {item}"


@task(name="sweep.mint")
def mint(item: str) -> dict:
    return {"token": build_secret(item), "label": "public-label"}


@task(name="sweep.quote")
def quote(text: str) -> None:
    raise PermanentError(f"cannot parse {text}")


def plant_in_jobs():
    card = build_secret("job")
    quoting = charge.using(metadata={"card": card})
    quoting.using(idempotency_key=f"pay-{card}").enqueue(card, note=f"for {card}")
    quoting.enqueue(card, fails=True)
    quoting.schedule("nightly", every=3600, payload={"card": card, "note": card}).run_now()
    quoting.using(run_after=600).enqueue(card).cancel(f"{card} was stolen")
    task(name="sweep.marked_later")(quote.__wrapped__).enqueue(build_secret("late"))
    testing.drain()
    DeadLetter.objects.get(task_name=charge.name).replay({"card": "another"}, checkpoints="keep")
    Schedule.objects.update(error=f"cannot enqueue {card}")


def plant_in_workflow():
    card = build_secret("context")
    child = Flow("child", context={"own": build_secret("child")})
    child.step("use own", charge.prepare(Ref("own")))
    child.step("inherited", charge.prepare(Ref("_parent.for_child")))
    child.step("mint", mint.prepare("nested"))
    context = {"card": card, "cards": [build_secret("item")], "labels": ["mapped"], "public": "public-value"}
    context |= {"for_child": build_secret("parent"), "unused": build_secret("skipped"), "pin": "42"}
    flow = Flow("order", context=context, metadata={"card": card}, on_failed=summarize)
    flow.step("direct", charge.prepare(Ref("card")), rollback=charge.prepare(build_secret("rollback")))
    flow.step("short", charge.prepare(Ref("pin")))
    flow.step("literal", charge.prepare(Ref("absent", default=build_secret("default"))))
    flow.step("skipped", charge.prepare(Ref("unused")), when=Ref("card") != card)
    flow.step("each", charge_item, fan_out=Ref("cards"))
    flow.step("mint", mint.prepare("result"))
    flow.step("mint_each", mint, fan_out=Ref("labels"))
    flow.step("child", child)
    flow.wait_for("message")
    for path in ("mint.token", "mint_each.results.0.token", "child.mint.token", "message"):
        flow.step(f"use {path.replace('.', ' ')}", charge.prepare(Ref(path)), after=[path.partition(".")[0]])
    flow.step("quote", quote.prepare(Ref("card")), on_failure="continue")
    workflow = flow.start(idempotency_key=f"order-{card}")
    workflow.send("message", build_secret("message"))
    return workflow


@pytest.fixture
def workflow(db, monkeypatch):
    """The root workflow, once every secret is stored and all work has ended."""
    plant_in_jobs()
    started = plant_in_workflow()
    testing.drain()
    marked = task(name="sweep.marked_now", sensitive=["text"])(quote.__wrapped__)
    monkeypatch.setitem(registry.tasks, "sweep.marked_later", marked)
    return started


def read_api():
    api = Api(None, "read_only")
    models = {"jobs": Job, "workflows": Workflow, "cron": Schedule, "dlq": DeadLetter}
    routes = [route for viewset in FlowqViewSet.__subclasses__() for route in viewset.get_routes()]
    for route in routes:
        if route.method != "GET" or not route.path.startswith("api/"):
            continue
        for row in models[route.path.split("/")[2]].objects.all() if "{id}" in route.path else [None]:
            address = "/flowq/" + route.path.format(id=row and row.pk)
            responses = [api.client.get(address)]
            if route.stream_kind:
                responses.append(Client().get(address, {"token": row.watch_token(result=True)}))
            for response in responses:
                assert response.status_code == 200
                yield address, response.getvalue()
    # What the channel layer publishes.
    yield "job events", jobs.serialize_jobs(list(Job.objects.all()))
    yield "workflow events", workflows.serialize_events(list(Workflow.objects.all()))


def read_admin(console):
    addresses = [
        get_admin_url(Overview),
        get_admin_url(DeadLetter, "analysis", state="all"),
        get_admin_url(DeadLetter, state="all"),
    ]
    for model in (Job, DeadLetter, Workflow, Schedule):
        addresses += [
            get_admin_url(model),
            *(get_admin_url(model, "change", row.pk) for row in model.objects.all()),
        ]
    addresses += [get_admin_url(DeadLetter, "replay", row.pk) for row in DeadLetter.objects.all()]
    for address in (*addresses, get_admin_url(Schedule, "edit", Schedule.objects.get().pk)):
        page = console.get(address)
        assert page.status == 200
        yield address, page.html


def read_commands():
    commands = [["show", str(row.pk)] for model in (Job, Workflow) for row in model.objects.all()]
    for words in (*commands, ["dlq", "list"], ["dlq", "summary"], ["schedules"], ["status"], ["tasks"]):
        for flags in ([], ["--json"]):
            call_command("flowq", *words, *flags, stdout=(output := io.StringIO()))
            yield words, output.getvalue()


@pytest.mark.long
def test_read_every_interface_with_planted_secrets_shows_none(workflow, admin_client):
    outputs = [*read_api(), *read_admin(Console(admin_client)), *read_commands()]
    assert [source for source, output in outputs if MARKER in str(output)] == []
    context = Api(None).get(f"workflows/{workflow.id}")["context"]
    assert (context["public"], context["pin"]) == ("public-value", "********")
    assert context["mint"] == {"token": "********", "label": "public-label"}
    assert Workflow.objects.get(id=workflow.id).context["card"] == build_secret("context")


def test_search_admin_for_secret_finds_nothing(workflow, admin_client):
    console, card = Console(admin_client), build_secret("job")
    terms = [MARKER, f"pay-{card}", f"card={card}", f"note={card}", f"text={build_secret('context')}"]
    for model in (Job, DeadLetter, Workflow):
        for term in (*terms, f"order-{build_secret('context')}"):
            assert console.open_list(model, q=term).row_ids == []
        assert console.open_list(model, q="cannot parse").row_ids
    assert len(console.open_list(Job, q="item=result").row_ids) == 1
    query = {"app_label": "django_flowq", "model_name": "deadletter", "field_name": "job", "term": MARKER}
    assert admin_client.get("/admin/autocomplete/", query).json()["results"] == []


def test_read_running_workflow_before_sensitive_step_starts_hides_its_input(db):
    flow = Flow("order", context={"labels": ["first", "second"]})
    flow.step("mint", mint, fan_out=Ref("labels"))
    flow.step("charge", charge_item, fan_out=Ref("mint.results"), after=["mint"])
    flow.start()
    api = Api(None)
    api.get("jobs")
    assert api.get(f"jobs/{testing.run_next().id}")["result"] == {"value": "********"}


def test_open_socket_with_planted_secret_hides_it(transactional_db):
    charge.using(metadata={"card": MARKER}).enqueue(MARKER)
    answer = read_first_message(f"/flowq/ws/jobs/{testing.run_next().id}", build_auth_header(Api(None).token))
    assert answer["data"]["metadata"] == {"card": "********"}
    assert MARKER not in str(answer)


def test_lease_job_with_sensitive_argument_returns_real_values(db):
    flow = Flow("video", context={"key": MARKER})
    flow.step("transcode", transcode.using(metadata={"key": MARKER}).prepare(secret=Ref("key")))
    flow.start()
    (lease,) = Api(None, "worker").lease()
    assert lease["job"]["payload"] == {"secret": MARKER, "_context": {"key": MARKER}}
    assert lease["job"]["metadata"] == {"key": MARKER}


def test_redact_value_with_many_secrets_hides_each():
    secrets = [f"card-{index:05}" for index in range(2_000)]
    redacted = redaction.Redactor([secrets]).redact_value([f"paid by {each}." for each in secrets])
    assert set(redacted) == {"paid by ********."}
