"""Left-to-right layered layout of a workflow's graph, for the workflow admin's SVG."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean

NODE_WIDTH, NODE_HEIGHT = 132, 44
_COLUMN_GAP, _ROW_GAP, _MARGIN = 40, 16, 8
_ARROW_GAP = 2

# (step name, column): a step, or a dummy node where its edges cross a later column.
_Node = tuple[str, int]


@dataclass(frozen=True)
class Layout:
    corners: dict[str, tuple[int, int]]
    """The top left corner of each step."""
    edges: list[str]
    """SVG paths."""
    width: int
    height: int


def compute_layout(dependencies: Mapping[str, Collection[str]]) -> Layout:
    """Lay out the steps so that no edge crosses one. `dependencies` maps each step to its dependencies."""
    column: dict[str, int] = {}
    for name in TopologicalSorter(dependencies).static_order():
        column[name] = max((column[parent] + 1 for parent in dependencies[name]), default=0)
    routes = [
        [*((parent, between) for between in range(column[parent], column[name])), (name, column[name])]
        for name, parents in dependencies.items()
        for parent in parents
    ]
    predecessors: dict[_Node, set[_Node]] = {(name, column[name]): set() for name in dependencies}
    for route in routes:
        for source, target in pairwise(route):
            predecessors.setdefault(target, set()).add(source)
    heights = {node: NODE_HEIGHT if column[node[0]] == node[1] else 0 for node in predecessors}
    centers = _assign_centers(predecessors, heights)
    shift = _MARGIN - min((centers[node] - heights[node] / 2 for node in centers), default=0)
    y = {node: round(center + shift) for node, center in centers.items()}
    return Layout(
        {
            name: (_get_column_x(column[name]), y[name, column[name]] - NODE_HEIGHT // 2)
            for name in dependencies
        },
        [_build_svg_path(route, y) for route in routes],
        width=_get_column_x(max(column.values(), default=0)) + NODE_WIDTH + _MARGIN,
        height=max((y[node] + heights[node] // 2 for node in y), default=0) + _MARGIN,
    )


def _assign_centers(predecessors: dict[_Node, set[_Node]], heights: dict[_Node, int]) -> dict[_Node, float]:
    """Return each node's y center. Ordering by the predecessors' mean center minimizes edge crossings."""
    columns: defaultdict[int, list[_Node]] = defaultdict(list)
    for node in predecessors:
        columns[node[1]].append(node)
    centers: dict[_Node, float] = {}
    for _, nodes in sorted(columns.items()):
        target_centers = {
            node: fmean([centers[predecessor] for predecessor in predecessors[node]] or [0]) for node in nodes
        }
        min_top = float("-inf")
        for node in sorted(nodes, key=target_centers.__getitem__):
            centers[node] = max(target_centers[node], min_top + heights[node] / 2)
            min_top = centers[node] + heights[node] / 2 + _ROW_GAP
        mean_offset = fmean(centers[node] - target_centers[node] for node in nodes)
        for node in nodes:
            centers[node] -= mean_offset
    return centers


def _get_column_x(column: int) -> int:
    return _MARGIN + column * (NODE_WIDTH + _COLUMN_GAP)


def _build_svg_path(route: list[_Node], y: dict[_Node, int]) -> str:
    parts = [f"M{_get_column_x(route[0][1]) + NODE_WIDTH},{y[route[0]]}"]
    for source, target in pairwise(route):
        end = _get_column_x(target[1])
        bend = end - _COLUMN_GAP // 2
        parts.append(f"C{bend},{y[source]} {bend},{y[target]} {end - 6},{y[target]}")
        parts.append(f"H{end - _ARROW_GAP if target == route[-1] else end + NODE_WIDTH}")
    return "".join(parts)
