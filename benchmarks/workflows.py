"""Workflows, timed from before the first is defined until the last has finished."""

from functools import partial

from django.db.models import Max

from benchmarks import peers
from benchmarks.harness import execute_sql, scenario, wait_until
from benchmarks.workflow_tasks import increment, sum_numbers
from django_flowq import Flow, Job, Ref, Workflow
from django_flowq.db import clock


def build_chain(length, first=0):
    """Return a workflow in which each step receives the previous step's result."""
    flow = Flow("chain").step("s0", increment.prepare(first))
    for number in range(1, length):
        flow.step(f"s{number}", increment.prepare(Ref(f"s{number - 1}")), after=f"s{number - 1}")
    return flow


def build_fan_out(count):
    flow = Flow("fan", context={"items": list(range(count))}).step("each", increment, fan_out=Ref("items"))
    return flow.step("join", sum_numbers.prepare(Ref("each.results")), after="each")


def measure_completion(bench, start_work, model=Workflow):
    """Return the seconds from calling `start_work`, with an idle worker, until its work completes."""
    bench.reset()
    with bench.worker():
        started_at = clock.now()
        start_work()
        wait_until(lambda: not model.objects.filter(finished_at=None).exists())
    assert not model.objects.exclude(status="completed").exists()
    return (model.objects.aggregate(last=Max("finished_at"))["last"] - started_at).total_seconds()


@scenario
def chains_beside_dbos(bench):
    count = bench.scale_count(2_000)
    single_seconds, bulk_seconds, *peer_rates = bench.measure_medians(
        partial(
            measure_completion, bench, lambda: [build_chain(5, number).start() for number in range(count)]
        ),
        partial(
            measure_completion,
            bench,
            lambda: Flow.start_many(build_chain(5, number) for number in range(count)),
        ),
        *(
            partial(peers.read_program_rate, bench, "benchmarks.peers.dbos_worker", count, threads)
            for threads in (2, 8)
        ),
    )
    for method, seconds in (("a start() each", single_seconds), ("one start_many()", bulk_seconds)):
        rate = 5 * count / seconds
        bench.report(
            f"Five-step chains, {method}", rate, "steps/s", baseline=("DBOS", max(peer_rates)), at_least=3
        )


@scenario
def fan_out_beside_plain_jobs(bench):
    count = bench.scale_count(10_000)
    fan_out_seconds, plain = bench.measure_medians(
        partial(measure_completion, bench, lambda: build_fan_out(count).start()),
        partial(
            measure_completion, bench, lambda: increment.enqueue_many({"item": n} for n in range(count)), Job
        ),
    )
    bench.report(
        f"Fan-out of {count:,} and its join", fan_out_seconds, "s", baseline=("plain jobs", plain), at_most=3
    )


@scenario
def workflows_grow_linearly(bench):
    def measure_unit_cost(build, count):
        seconds = measure_completion(bench, lambda: build(count).start())
        tables = ("flowq_workflow", "flowq_step", "flowq_job")
        size = sum(execute_sql("SELECT pg_total_relation_size(%s)", [table])[0][0] for table in tables)
        return 1000 * seconds / count, size / count

    for label, build, largest in (("chain", build_chain, 10_000), ("fan-out", build_fan_out, 100_000)):
        large = bench.scale_count(largest)
        small = max(1, large // 10)
        costs = zip(measure_unit_cost(build, large), measure_unit_cost(build, small), strict=True)
        for unit, (at_large, at_small) in zip(("ms each", "bytes each"), costs, strict=True):
            bench.report(
                f"A {label} of {large:,}", at_large, unit, baseline=(f"of {small:,}", at_small), at_most=1.5
            )
