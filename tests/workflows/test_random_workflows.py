"""Seeded random workflows, whose jobs finish in random batches."""

import random

import pytest

from django_flowq import DeadLetter, Flow, Job, Ref, Step, Workflow
from django_flowq.db import clock
from django_flowq.jobs import cancel
from tests.workflows.support import claim, finish, get_statuses, set_buffer_size
from tests.workflows.tasks import clear_failures, get_recorded_labels, inject_failures, record, record_item

pytestmark = pytest.mark.django_db

POLICIES = ("halt", "halt", "skip", "continue")


class ReferenceModel:
    """A model of one workflow of plain steps, recomputed after every change."""

    def __init__(self, rng):
        self.names = [f"s{number}" for number in range(rng.randint(1, 8))]
        self.after, self.upstream = {}, {}
        for index, name in enumerate(self.names):
            self.after[name] = rng.sample(self.names[:index], min(index, rng.randint(0, 3)))
            self.upstream[name] = set(self.after[name]).union(*map(self.upstream.get, self.after[name]))
        self.policy = {name: rng.choice(POLICIES) for name in self.names}
        self.condition_false = {name for name in self.names if rng.random() < 0.15}
        self.has_rollback = {name for name in self.names if rng.random() < 0.6}
        self.steps = dict.fromkeys(self.names, "pending")
        self.completed, self.ending, self.status = [], None, "running"
        self.advance()

    def build_flow(self, rng):
        flow = Flow("random", context={"no": False})
        for name in rng.sample(self.names, len(self.names)):
            flow.step(
                name,
                record.prepare(name),
                after=self.after[name],
                on_failure=self.policy[name],
                when=Ref("no") if name in self.condition_false else None,
                rollback=record.prepare(f"undo {name}") if name in self.has_rollback else None,
            )
        return flow

    def get_steps(self, *expected_statuses):
        return [name for name, status in self.steps.items() if status in expected_statuses]

    def finish_jobs(self, names, broken):
        was_ending = self.ending
        for name in names:
            if self.steps[name] == "rolling_back":
                self.steps[name] = "rollback_failed" if f"undo {name}" in broken else "rolled_back"
            elif name not in broken:
                self.steps[name] = "completed"
                self.completed.append(name)
            elif was_ending:
                self.steps[name] = "cancelled"
            else:
                self.steps[name] = "skipped" if self.policy[name] == "skip" else "failed"
                self.ending = "failed" if self.policy[name] == "halt" else self.ending
        self.advance()

    def advance(self):
        for name in self.get_steps("pending"):
            if self.ending:
                self.steps[name] = "cancelled"
            elif self.upstream[name].intersection(self.get_steps("skipped")):
                self.steps[name] = "skipped"
            elif self.upstream[name].isdisjoint(self.get_steps("pending", "running")):
                self.steps[name] = "ruled out" if name in self.condition_false else "running"
        if self.get_steps("running", "rolling_back"):
            return
        pending_rollbacks = [
            name for name in self.completed if name in self.has_rollback and self.steps[name] == "completed"
        ]
        if self.ending and pending_rollbacks:
            self.steps[pending_rollbacks[-1]] = "rolling_back"
        else:
            self.status = self.ending or (
                "partially_failed" if self.get_steps("failed", "skipped") else "completed"
            )

    def cancel(self):
        self.ending = self.ending or "cancelled"
        self.advance()

    def retry(self):
        self.steps.update(
            dict.fromkeys(self.get_steps("failed", "skipped", "cancelled", "rolled_back"), "pending")
        )
        self.steps.update(dict.fromkeys(self.get_steps("rollback_failed"), "completed"))
        self.completed = [name for name in self.completed if self.steps[name] == "completed"]
        self.ending, self.status = None, "running"
        self.advance()


def pop_random_batch(running, rng):
    rng.shuffle(running)
    return [running.pop() for _ in range(rng.randint(1, len(running)))]


@pytest.mark.parametrize("seed", range(40))
def test_random_workflow_matches_reference_model(seed):
    rng = random.Random(seed)
    model = ReferenceModel(rng)
    workflow, running = model.build_flow(rng).start(), []
    for failure_rate in (0.3, 0.2, 0):
        clear_failures()
        broken = {
            label for name in model.names for label in (name, f"undo {name}") if rng.random() < failure_rate
        }
        inject_failures(*broken)
        while True:
            running += claim()
            workflow.refresh_from_db()
            expected = {name: status.replace("ruled out", "skipped") for name, status in model.steps.items()}
            assert (workflow.status, get_statuses(workflow)) == (model.status, expected)
            assert len(running) == len(model.get_steps("running", "rolling_back"))
            if not running:
                break
            if rng.random() < failure_rate / 4:
                workflow.cancel()
                model.cancel()
                continue
            batch = pop_random_batch(running, rng)
            finish(batch)
            ended = Job.objects.filter(id__in=[run.id for run in batch]).order_by("finished_at", "id")
            model.finish_jobs(ended.values_list("step__name", flat=True), broken)
        if model.status == "completed":
            return
        workflow.retry()
        model.retry()
    pytest.fail("With nothing broken, it should have completed.")


def build_random_tree(rng, prefix, labels, depth=0):
    flow, names = Flow(prefix, context={"items": [1, 2, 3]}), []
    for number in range(rng.randint(1, 4)):
        name, kind = f"{prefix}{number}", rng.random()
        options = {"after": rng.sample(names, min(len(names), 2) * rng.randint(0, 1))}
        options["on_failure"] = rng.choice(POLICIES)
        if kind < 0.35 and depth < 2:
            flow.step(name, build_random_tree(rng, name, labels, depth + 1), **options)
        elif kind < 0.55:
            undo = record_item.prepare(label=f"undo {name}")
            flow.step(name, record_item.prepare(label=name), fan_out=Ref("items"), rollback=undo, **options)
            labels += [f"{name} {item}" for item in (1, 2, 3)]
        else:
            flow.step(name, record.prepare(name), rollback=record.prepare(f"undo {name}"), **options)
            labels.append(name)
        names.append(name)
    return flow


def get_applied_labels():
    """Return the labels in effect, asserting that none is applied twice or rolled back unapplied."""
    done = set()
    for label in get_recorded_labels():
        assert (label.removeprefix("undo ") in done) == label.startswith("undo "), get_recorded_labels()
        done ^= {label.removeprefix("undo ")}
    return done


def run_with_interference(rng, failure_rate):
    running = []
    while running := running + claim(rng.randint(1, 5)):
        finish(pop_random_batch(running, rng))
        live = list(Workflow.objects.filter(status="running").order_by("id"))
        if live and rng.random() < failure_rate / 2:
            rng.choice(live).cancel()
        if rng.random() < failure_rate:
            DeadLetter.objects.filter(job__traits__rollback=True).replay()
    cancel.process_requests(clock.now())


@pytest.mark.parametrize("seed", range(25))
def test_random_tree_finishes_and_repeats_no_work(seed, monkeypatch):
    if seed % 3 == 0:
        set_buffer_size(monkeypatch, 0)
    rng, labels = random.Random(seed), []
    workflow = build_random_tree(rng, "s", labels).start()
    for failure_rate in (0.15, 0.1, 0):
        clear_failures()
        inject_failures(
            *(name for label in labels for name in (label, f"undo {label}") if rng.random() < failure_rate)
        )
        run_with_interference(rng, failure_rate)
        assert not Workflow.objects.filter(finished_at=None).exists()
        assert not Step.objects.filter(status__in=["pending", "running", "rolling_back"]).exists()
        assert workflow.wait(0).failed_rollbacks == Step.objects.exclude(rollback_error=None).count()
        if workflow.status == "completed":
            break
        if workflow.status != "partially_failed":
            stuck = set(Step.objects.exclude(rollback_error=None).values_list("name", flat=True))
            assert {label.split()[0] for label in get_applied_labels()} == stuck
        workflow.retry()
    assert (workflow.status, get_applied_labels()) == ("completed", set(labels))
    assert not DeadLetter.objects.filter(replayed_at=None).exists()
