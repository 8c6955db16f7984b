from django_flowq import Breaker, Concurrency, RateLimit, task


@task(concurrency=Concurrency(1, key="key"))
def in_order(key: int) -> None:
    pass


@task(concurrency=Concurrency(4, key="key"))
def four_per_key(key: int) -> None:
    pass


@task(rate_limit=RateLimit(1_000, per=1, key="key"))
def rated_per_key(key: int) -> None:
    pass


@task(rate_limit=RateLimit(1, per=86_400))
def once_a_day(n: int) -> None:
    pass


@task(breaker=Breaker("down"))
def behind_a_breaker(n: int) -> None:
    pass
