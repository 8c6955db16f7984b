from django_flowq import task


@task
def increment(item: int) -> int:
    return item + 1


@task
def sum_numbers(numbers: list[int]) -> int:
    return sum(numbers)
