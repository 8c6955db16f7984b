"""A CSV import that shows its progress, and resumes after a crash or a deploy."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, chain, islice

from django.core.files.storage import default_storage

from django_flowq import Context, PermanentError, Snooze, task
from shop.models import Product

ROWS_PER_CHUNK = 2_000
# Not 12.000, which is twelve to some people and twelve thousand to others.
CENTS_PATTERN = re.compile(r"(\d{1,15})(\.00?)?")
TOTAL_PATTERN = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)


@task(takes_context=True, timeout=None, fail_on=(UnicodeDecodeError, csv.Error))
def import_products(context: Context, path: str) -> dict:
    def read_chunks() -> Iterator[Sequence[tuple[str, int]]]:
        for chunk in batched(read_rows(path), ROWS_PER_CHUNK, strict=False):
            if context.stopping:
                raise Snooze(0)
            yield chunk

    # The whole file is checked first, so that a corrected one can be sent without duplicating rows.
    total = context.checkpoint("check", lambda: sum(map(len, read_chunks())))

    def save_chunk(chunk: Sequence[tuple[str, int]], done: int) -> None:
        Product.objects.bulk_create(Product(name=name, cents=cents) for name, cents in chunk)
        # Inside the checkpoint, so that progress does not decrease while a later run skips finished chunks.
        context.progress(done, total, f"{done:,} products")

    done = 0
    for chunk in read_chunks():
        done += len(chunk)
        context.checkpoint(f"to {done}", partial(save_chunk, chunk, done), atomic=True)
    return {"imported": done}


def read_rows(path: str) -> Iterator[tuple[str, int]]:
    with default_storage.open(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        first_lines = list(islice(text, 20))
        first = next((line for line in first_lines if line.strip()), "")
        reader = csv.reader(chain(first_lines, text), delimiter=max(",;\t", key=first.count), strict=True)
        rows = (row for row in reader if "".join(row).strip())
        header = [cell.strip().lower() for cell in next(rows, [])]
        if header.count("name") != 1 or header.count("cents") != 1:
            raise PermanentError("The first line must name the columns name and cents.")
        for row in rows:
            try:
                yield parse_row(header, row)
            except ValueError as error:
                raise PermanentError(f"Line {reader.line_num}: {error} Nothing was imported.") from None


def parse_row(header: list[str], row: list[str]) -> tuple[str, int]:
    if len(row) != len(header):
        raise ValueError(f"it has {len(row)} columns, and the first has {len(header)}.")
    name, cents = " ".join(row[header.index("name")].split()), row[header.index("cents")].strip()
    if not name or "\0" in name:
        raise ValueError("the name is empty or has a NUL character.")
    if TOTAL_PATTERN.fullmatch(name):
        raise ValueError(f"{name!r} looks like a row of totals. Remove it, or rename the product.")
    if not (number := CENTS_PATTERN.fullmatch(cents)):
        raise ValueError(f"write the cents in digits alone, not as {cents[:40]!r}.")
    return name, int(number[1])
