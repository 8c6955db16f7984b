"""Finds the step names in a handler's source. `history` calls it.

A new step that precedes a stored step is either an insertion, which is safe, or a rename, which would repeat
an effect. The run cannot tell without executing the new step, but the source shows whether the stored name
is still there. A name that is not found counts as missing, so any doubt makes the job wait.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from django_flowq.models.attempt import CheckpointKind

_KIND_BY_METHOD = {
    f"{prefix}{method}": kind
    for method, kind in {
        "checkpoint": CheckpointKind.CHECKPOINT,
        "sleep_for": CheckpointKind.SLEEP,
        "sleep_until": CheckpointKind.SLEEP,
        "wait_for_message": CheckpointKind.MESSAGE,
        "run_child": CheckpointKind.CHILDREN,
        "run_children": CheckpointKind.CHILDREN,
    }.items()
    for prefix in ("", "a")
}


class NamePattern(NamedTuple):
    kind: str
    regex: re.Pattern[str]

    def matches(self, name: str, kind: str) -> bool:
        return kind == self.kind and bool(self.regex.fullmatch(name))


@lru_cache(maxsize=256)
def find_patterns(handler: Callable[..., Any]) -> frozenset[NamePattern]:
    """Return the names of the steps of `handler`, and of the functions to which it passes its context."""
    patterns: set[NamePattern] = set()
    pending, seen = [inspect.unwrap(handler)], set()
    while pending:
        if (function := pending.pop()) in seen or not inspect.isfunction(function):
            continue
        seen.add(function)
        parameters = {*inspect.getargs(function.__code__).args}
        for call in _iterate_calls(function):
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            if isinstance(call.func, ast.Attribute) and (kind := _KIND_BY_METHOD.get(call.func.attr)):
                if regex := _compile_name(call, function.__globals__):
                    patterns.add(NamePattern(kind, regex))
            elif any(isinstance(argument, ast.Name) and argument.id in parameters for argument in arguments):
                pending.append(inspect.unwrap(_resolve_global(call.func, function.__globals__)))
    return frozenset(patterns)


def _iterate_calls(function: Callable[..., Any]) -> Iterator[ast.Call]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError, SyntaxError:
        return
    yield from (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _resolve_global(node: ast.expr, namespace: dict[str, Any]) -> Any:
    """Return the value of a global name or of a module's attribute, or None."""
    match node:
        case ast.Name(name):
            return namespace.get(name)
        case ast.Attribute(value, name) if inspect.ismodule(module := _resolve_global(value, namespace)):
            return getattr(module, name, None)
    return None


def _compile_name(call: ast.Call, namespace: dict[str, Any]) -> re.Pattern[str] | None:
    """Return the pattern of the `name` argument, or None unless it has literal text."""
    keywords = (keyword.value for keyword in call.keywords if keyword.arg == "name")
    match next(keywords, call.args[0] if call.args else None):
        case ast.Constant(str(text)):
            return re.compile(re.escape(text.strip()))
        case ast.JoinedStr(parts):
            texts = [str(part.value) if isinstance(part, ast.Constant) else None for part in parts]
            if any(text and text.strip() for text in texts):
                return re.compile("".join(".*" if text is None else re.escape(text) for text in texts))
        case ast.expr() as node if isinstance(constant := _resolve_global(node, namespace), str):
            return re.compile(re.escape(constant.strip()))
    return None
