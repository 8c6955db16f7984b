"""Several limits on one task, tenants as keys, keyed breakers, default limits, overrides and stopped keys."""

import pytest
from django.core.exceptions import ImproperlyConfigured

from django_flowq import (
    TENANT,
    Breaker,
    Concurrency,
    DeadLetter,
    InvalidOption,
    Job,
    PermanentError,
    RateLimit,
    batch_task,
    conf,
    override_limit,
    reset_limit,
    task,
)
from django_flowq.limits import breakers, key_scanner, keys
from django_flowq.models import StoppedKey
from django_flowq.models.job import Stage
from django_flowq.testing import drain
from django_flowq.workflows import specs


def define(name="work", handler=None, **options):
    def work(item: int = 0) -> None: ...

    return task(name=f"{__name__}.{name}", **options)(handler or work)


def enqueue(work, count, tenant="", item=0):
    return [work.using(tenant=tenant).enqueue(item) for _ in range(count)]


def get_tenants(runs):
    return "".join(sorted(run.tenant for run in runs))


def get_waiting_reasons():
    return {job.waiting_reason for job in Job.objects.filter(stage__isnull=False)}


def fail_for_item_one(item: int = 0) -> None:
    if item == 1:
        raise ConnectionError


@pytest.mark.parametrize("step", [1, -1])
def test_claim_with_tenant_and_total_concurrency_respects_both(worker, create_worker, step):
    work = define(concurrency=[Concurrency(2, key=TENANT), 5][::step])
    enqueue(work, 4, "a")
    runs = worker.claim()
    assert get_tenants(runs) == "aa"
    assert get_waiting_reasons() == {"Its concurrency limit of 2 for its tenant is in use."}
    others = enqueue(work, 2, "b") + enqueue(work, 2, "c")
    assert len(create_worker().claim()) == 3
    assert worker.claim() == []
    waiting = Job.objects.get(id__in=[job.id for job in others], status="pending")
    assert waiting.waiting_reason == "Its concurrency limit of 5 is in use."
    worker.run(runs[:1])
    assert len(worker.claim()) == 1


@pytest.mark.parametrize("step", [1, -1])
def test_claim_with_name_first_in_one_task_and_second_in_another_shares_the_limit(worker, step):
    shared = Concurrency(3, name="pool")
    tasks = [define("single", concurrency=shared), define("double", concurrency=[9, shared])]
    claimed_counts = []
    for work in tasks[::step]:
        enqueue(work, 2)
        claimed_counts.append(len(worker.claim()))
    assert claimed_counts == [2, 1]


def test_claim_with_ordered_limit_listed_second_keeps_order(worker):
    work = define(handler=fail_for_item_one, concurrency=[10, Concurrency(1, key=TENANT)])
    first, second = (work.using(tenant="a").enqueue(item) for item in (1, 2))
    worker.run(worker.claim())
    assert worker.claim() == []
    assert f"job {first.id} is ahead" in second.waiting_reason


def test_claim_with_two_rate_limits_respects_both(worker, advance_clock):
    enqueue(define(rate_limit=[RateLimit(2, per=100), RateLimit(3, per=10_000, key=TENANT)]), 5, "a")
    counts = []
    for _ in range(3):
        counts.append(len(worker.claim()))
        advance_clock(101)
    assert counts == [2, 1, 0]
    assert all("3 per 10000 s for its tenant" in reason for reason in get_waiting_reasons())


def test_batch_with_extra_limit_counts_one_call_and_has_a_key_that_0_1_2_parses(worker):
    @batch_task(name=f"{__name__}.batch", size=4, wait=0, concurrency=[9, Concurrency(2, key=TENANT)])
    def work(items: list[int]) -> None: ...

    (job, *_) = enqueue(work, 12, "a")
    assert [len(worker.claim()) for _ in range(3)] == [1, 1, 0]
    assert Job.objects.filter(status="running").count() == 8
    reduced_key = keys.replace_batch_size(job.gate, 2)
    assert keys.get_batch_size(work.definition, reduced_key) == 2
    assert keys.parse_extra_digests(reduced_key) == keys.parse_extra_digests(job.gate)
    assert min(4, int(job.gate[60:]), int(reduced_key[60:])) == 4


def test_breaker_with_key_opens_and_closes_for_that_key_only(worker, advance_clock):
    breaker = Breaker("hosts", failure_threshold=2, reset_timeout=600, key="item")
    work = define(handler=fail_for_item_one, breaker=breaker, max_attempts=1)
    enqueue(work, 2, item=1)
    worker.run(worker.claim())
    blocked, _ = enqueue(work, 2, item=1)
    healthy = work.enqueue(2)
    assert drain() == [healthy]
    assert "'hosts' for its key is open until" in blocked.waiting_reason
    advance_clock(601)
    assert [run.id for run in worker.claim()] == [blocked.id]
    assert worker.claim() == []
    assert not breakers.reset("hosts", key=2)
    assert breakers.reset("hosts", key=1)
    assert len(worker.claim()) == 1


def test_default_limits_apply_unless_the_task_sets_the_option(worker, configure):
    first, second = define("first"), define("second")
    exempt, own = define("exempt", concurrency=None), define("own", concurrency=3)
    configure(TASK_DEFAULTS={"concurrency": Concurrency(2, key=TENANT, name="plan")})
    for work, tenant in ((first, "a"), (second, "a"), (first, "b"), (exempt, "e"), (own, "o")):
        enqueue(work, 4, tenant)
    assert get_tenants(worker.claim()) == "aabbeeeeooo"


def test_default_limit_with_argument_key_is_refused(settings):
    settings.FLOWQ = {"TASK_DEFAULTS": {"rate_limit": RateLimit(1, key="account")}}
    with pytest.raises(ImproperlyConfigured, match="key=TENANT"):
        conf.get_settings()
    settings.FLOWQ = {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": [1, RateLimit(1)]}, "or a list of them"),
        ({"concurrency": [2] * 9}, "at most 8"),
        ({"breaker": [Breaker("a"), Breaker("a", key=TENANT)]}, "different name"),
        ({"concurrency": [Concurrency(1, stop_on_dead_letter=True)] * 2}, "only one"),
        ({"breaker": Breaker("a", key="itme")}, "needs an argument"),
    ],
)
def test_define_with_invalid_limits_raises(options, message):
    with pytest.raises(InvalidOption, match=message):
        define(**options)


def test_task_spec_with_new_limit_options_has_only_the_fields_of_0_1_2():
    work = define(concurrency=[Concurrency(2, key=TENANT), 5], breaker=Breaker("b", key="item"))
    assert specs.build_task_spec(work).limits == (
        '{"concurrency":{"limit":2,"key":null,"name":null,"ordered":true},'
        '"breaker":{"name":"b","failure_threshold":5,"reset_timeout":30.0,"half_open_max":1}}'
    )


def test_override_for_one_key_takes_precedence_over_that_for_all(worker):
    work = define(concurrency=Concurrency(2, key=TENANT, name="plan"))
    enqueue(work, 6, "a"), enqueue(work, 6, "b")
    override_limit("plan", limit=1)
    assert override_limit("plan", key="a", limit=4).tenant == "a"
    assert get_tenants(worker.claim()) == "aaaab"
    assert "Its concurrency limit of 4 for its tenant is in use." in get_waiting_reasons()
    assert [reset_limit("plan"), reset_limit("plan")] == [True, False]
    assert get_tenants(worker.claim()) == "b"


def test_override_for_key_of_encrypted_task_applies(worker, configure):
    configure(ENCRYPTION_KEYS=["A" * 43 + "="])
    work = define(concurrency=Concurrency(2, key="item", name="plan"), encrypted=True)
    enqueue(work, 4, item=7)
    override_limit("plan", key=7, limit=3)
    assert len(worker.claim()) == 3


def test_override_of_rate_limit_releases_throttled_jobs(worker, monkeypatch):
    monkeypatch.setattr(key_scanner, "_MIN_KEY_BATCH_SIZE", 1)
    enqueue(define(rate_limit=RateLimit(1, per=86_400, key="item", name="daily")), 4, item=7)
    worker.run(worker.claim())
    assert worker.claim(1) == []
    assert Job.objects.filter(stage=Stage.THROTTLED).count() == 3
    override_limit("daily", key="7", limit=3)
    assert len(worker.claim()) == 2


def test_override_of_breaker_changes_its_threshold(db):
    work = define(handler=fail_for_item_one, breaker=Breaker("api", key=TENANT), max_attempts=1)
    override_limit("api", key="a", failure_threshold=1)
    enqueue(work, 3, "a", item=1), enqueue(work, 3, "b", item=1)
    assert get_tenants(drain()) == "abbb"
    assert breakers.reset("api")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("bath", {"limit": 1}, "no task has a limit named 'bath'.*both"),
        ("both", {"limit": 1}, "names a concurrency and a rate_limit"),
        ("both", {"kind": "concurrency", "per": 1}, "takes one or more of: limit"),
        ("both", {"kind": "concurrency"}, "takes one or more of: limit"),
        ("both", {"kind": "rate_limit", "limit": 0}, "^limit"),
        ("both", {"kind": "rate_limit", "limit": 1, "key": 1}, "has no key"),
        ("serial", {"limit": 2}, "ordered=False"),
    ],
)
def test_override_with_invalid_arguments_raises(db, name, arguments, message):
    concurrency = [Concurrency(2, name="both"), Concurrency(1, name="serial")]
    define(concurrency=concurrency, rate_limit=RateLimit(1, name="both"))
    with pytest.raises(InvalidOption, match=message):
        override_limit(name, **arguments)


@pytest.mark.parametrize("action", ["replay", "purge"])
def test_ordered_key_stops_at_dead_letter_until_it_is_closed(db, action):
    delivered, rejected = [], {1}

    def deliver(item: int) -> None:
        if item in rejected:
            raise PermanentError("rejected")
        delivered.append(item)

    work = define(handler=deliver, concurrency=Concurrency(1, key=TENANT, stop_on_dead_letter=True))
    work.using(tenant="a").enqueue_many({"item": item} for item in range(4))
    work.using(tenant="b").enqueue(9)
    drain()
    assert sorted(delivered) == [0, 9]
    # A replay that fails again stops the key again.
    DeadLetter.objects.all().replay()
    assert [job.status for job in drain()] == ["failed"]
    letter = DeadLetter.objects.get(replayed_at=None)
    assert get_waiting_reasons() == {
        f"Its concurrency key is stopped at dead letter {letter.id}, until that is replayed or purged."
    }
    rejected.clear()
    getattr(DeadLetter.objects.all(), action)()
    drain()
    assert delivered[2:] == ([1, 2, 3] if action == "replay" else [2, 3])
    assert not StoppedKey.objects.exists()
