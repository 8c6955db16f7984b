"""Random programs give the result of a plain run, whatever is killed, suspended or redelivered."""

from collections import Counter, deque
from functools import partial
from itertools import count

import pytest
from django.db import connection, transaction
from hypothesis import given, settings
from hypothesis import strategies as st

from django_flowq import ChildFailed, Job, PermanentError, Retry, WaitTimeout, task
from django_flowq.db.queries import checkpoints, claim
from django_flowq.db.records import LeaseOwner
from django_flowq.exceptions import ClaimLost
from django_flowq.internals.django import create_test_atomic
from django_flowq.jobs import finalize, leases
from django_flowq.testing import drain, run_next
from tests.durable.tasks import get_labels, record

TOPICS = ["a", "b"]
LEAF_INSTRUCTIONS = st.sampled_from(["effect", "atomic effect", "sleep", "timeout", "fail"])
PROGRAMS = st.recursive(
    st.lists(LEAF_INSTRUCTIONS, max_size=3),
    lambda programs: st.lists(LEAF_INSTRUCTIONS | st.lists(programs, max_size=2), min_size=1, max_size=3),
    max_leaves=4,
)
ROOT_PROGRAMS = st.tuples(PROGRAMS, st.lists(st.sampled_from(TOPICS), max_size=3)).flatmap(
    lambda parts: st.permutations([*parts[0], *parts[1]])
)
FAULTS = st.sampled_from([None, None, "kill before", "kill after", "retry after", "lose outcome"])


def interpret_plainly(program, path, inboxes, effects):
    """The reference: an instruction is a name, a topic, or a list of the children's programs."""
    values = []
    for index, instruction in enumerate(program):
        label = f"{path}/{index}"
        match instruction:
            case "effect" | "atomic effect":
                effects.append(f"{instruction} {label}")
                values.append(effects[-1])
            case "sleep" | "timeout":
                values.append(instruction)
            case "fail" if path:
                return "failed"
            case "a" | "b":
                values.append(inboxes[instruction].popleft())
            case list():
                children = enumerate(instruction)
                values.append(
                    [interpret_plainly(child, f"{label}.{number}", {}, effects) for number, child in children]
                )
    return values


def interpret_durably(context, program, path):
    values = []
    for index, instruction in enumerate(program):
        name, label = f"step {index}", f"{path}/{index}"
        match instruction:
            case "effect" | "atomic effect":
                effect = partial(record, f"{instruction} {label}")
                values.append(context.checkpoint(name, effect, atomic=instruction != "effect"))
            case "sleep":
                values.append(context.sleep_for(name, 60) or "sleep")
            case "timeout":
                try:
                    context.wait_for_message(name, topic="unused", timeout=60)
                except WaitTimeout:
                    values.append("timeout")
            case "fail" if path:
                raise PermanentError
            case "a" | "b":
                values.append(context.wait_for_message(name, topic=instruction))
            case list():
                calls = (
                    interpreter.prepare(child, f"{label}.{number}")
                    for number, child in enumerate(instruction)
                )
                results = context.run_children(name, calls, return_exceptions=True)
                values.append(
                    [value.status if isinstance(value, ChildFailed) else value for value in results]
                )
    return values


interpreter = task(takes_context=True, max_attempts=100)(interpret_durably)


class FaultInjector:
    """Applies the next of `faults` at each write of a step or an outcome."""

    def __init__(self, faults, patch):
        self._faults = deque(faults)
        # The effects that ran without their checkpoint being stored, which may therefore repeat.
        self.unrecorded_effects = Counter()
        self._save_step, self._finalize_jobs = checkpoints.save_step, finalize.finalize_jobs
        self._is_killed = False
        patch.setattr(checkpoints, "save_step", self.save_step)
        patch.setattr(finalize, "finalize_jobs", self.finalize_jobs)

    def save_step(self, run, lease_owner, step):
        fault = self._take_fault()
        if fault == "kill before":
            if step.kind == "checkpoint" and step.text.startswith('"effect'):
                self.unrecorded_effects[step.text.strip('"')] += 1
        elif not self._save_step(run, lease_owner, step):
            return False
        if fault in ("kill before", "kill after"):
            self._is_killed = True
            raise ClaimLost
        if fault == "retry after":
            raise Retry(after=0)
        return True

    def finalize_jobs(self, lease_owner, runs):
        if not (self._is_killed or self._take_fault() == "lose outcome"):
            return self._finalize_jobs(lease_owner, runs)
        self._is_killed = False
        # Lease recovery redelivers the job. The old run's outcome then arrives, and must be rejected.
        lost_runs = claim.get_running_jobs(Job.objects.filter(holder=lease_owner.id))
        for run in lost_runs:
            run.failure = leases.LOST
        self._finalize_jobs(LeaseOwner(lease_owner.id, "recovery"), lost_runs)
        Job.objects.update(losses=0)
        assert self._finalize_jobs(lease_owner, runs) == runs
        return runs

    def _take_fault(self):
        return self._faults.popleft() if self._faults else None


@pytest.mark.long
@pytest.mark.django_db
@settings(max_examples=20)
@given(ROOT_PROGRAMS, st.lists(FAULTS, min_size=6, max_size=20), st.randoms(use_true_random=False))
def test_random_program_with_faults_matches_plain_run(program, faults, random):
    messages = list(zip((topic for topic in program if topic in TOPICS), count()))
    inboxes = {name: deque(value for topic, value in messages if topic == name) for name in TOPICS}
    expected_effects = []
    expected_result = interpret_plainly(program, "", inboxes, expected_effects)
    with create_test_atomic(connection.alias), pytest.MonkeyPatch.context() as patch:
        injector = FaultInjector(faults, patch)
        job = interpreter.enqueue(program, "")
        for topic, value in messages:
            for _ in range(random.randrange(3)):
                run_next()
            # The producer also redelivers.
            for _ in range(random.randint(1, 2)):
                job.send_message(topic, value, idempotency_key=str(value))
        drain(advance=True)
        job.refresh_from_db()
        assert job.return_value == expected_result
        assert Counter(get_labels()) == Counter(expected_effects) + injector.unrecorded_effects
        assert Job.objects.count() == count_jobs(program, is_root=True)
        transaction.set_rollback(True)


def count_jobs(program, is_root=False):
    reached = program if is_root or "fail" not in program else program[: program.index("fail")]
    return 1 + sum(count_jobs(child) for step in reached if isinstance(step, list) for child in step)
