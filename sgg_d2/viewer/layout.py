"""Placing labels so that no two overlap. Sizes are (width, height), and y grows downwards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph import SceneGraph
from ..utils.images import image_size

COLUMN_GAP, ROW_GAP = 22.0, 8.0


class GraphLayout(NamedTuple):
    """The centres of N objects and R predicates, and the size of the whole.

    `curves` is (R, 2, 4, 2): cubic Bézier curves from the subject to each predicate, and from that
    to the object.
    """

    objects: np.ndarray
    predicates: np.ndarray
    size: np.ndarray
    curves: np.ndarray


def canvas_size(graph: SceneGraph, *others: SceneGraph) -> np.ndarray:
    """The image's width and height or, if those are unknown, enough for all the boxes."""
    if graph.width:
        return np.array([graph.width, graph.height], dtype=float)
    if graph.has_picture and (size := image_size(graph.image_bytes())):
        return np.array(size, dtype=float)
    corners = np.concatenate([x.boxes for x in (graph, *others)]).reshape(-1, 2)
    return corners.max(axis=0, initial=1)


Ends = Sequence[tuple[int, int]]


def _forest(count: int, ends: Ends) -> tuple[list[int], dict[int, list[int]], dict[int, int]]:
    """Roots, children, and each node's depth, parents first.

    Node `count + r` is predicate r. An object hangs from the first predicate that reaches it.
    """
    children: dict[int, list[int]] = defaultdict(list)
    for row, (subject, _) in enumerate(ends):
        children[subject].append(count + row)
    targets, roots, depths = {o for s, o in ends if s != o}, [], dict[int, int]()
    for root in sorted(children, key=targets.__contains__):
        if root in depths:
            continue
        roots.append(root)
        depths[root] = 0
        for node in (queue := [root]):
            for predicate in children[node]:
                depths[predicate] = depths[node] + 1
                if (target := ends[predicate - count][1]) not in depths:
                    depths[target] = depths[node] + 2
                    children[predicate].append(target)
                    queue.append(target)
    return roots, children, depths


def unfold(count: int, ends: Ends) -> tuple[list[int], Ends]:
    """Each node's object, and the ends as nodes.

    An arrow that would run back, or across other labels, gets a copy of its object instead.
    """
    depths, objects, unfolded = _forest(count, ends)[2], list(range(count)), []
    for subject, target in ends:
        if depths[target] != depths[subject] + 2:
            objects.append(target)
            target = len(objects) - 1
        unfolded.append((subject, target))
    return objects, unfolded


def lay_out_graph(object_sizes: np.ndarray, predicate_sizes: np.ndarray, ends: Ends) -> GraphLayout:
    """Trees of `unfold`'s nodes, from left to right, and under them those without a relation."""
    count, sizes = len(object_sizes), np.concatenate([object_sizes, predicate_sizes])
    roots, children, depth_of = _forest(count, ends)
    centres, depths, order = np.zeros_like(sizes), np.full(len(sizes), -1), list(depth_of)
    depths[order] = list(depth_of.values())
    heights = sizes[:, 1] + ROW_GAP  # of the band that a node and its descendants have alone
    for node in reversed(order):
        heights[node] = max(heights[node], heights[children[node]].sum())

    def stack(nodes: list[int], middle: float) -> None:
        own = heights[nodes]
        centres[nodes, 1] = middle - own.sum() / 2 + own.cumsum() - own / 2

    bottom, right = float(heights[roots].sum()), 0.0
    stack(roots, bottom / 2)
    for node in order:
        stack(children[node], centres[node, 1])
    for depth in range(depths.max(initial=-1) + 1):
        width = sizes[depths == depth, 0].max()
        centres[depths == depth, 0] = right + width / 2
        joining = depth % 2 and not all(children[x] for x in order if depth_of[x] == depth)
        right += width + COLUMN_GAP * (2.5 if joining else 1)  # room for arrows to a shared object

    alone = np.flatnonzero(depths < 0)
    padded = sizes[alone] + ROW_GAP
    if len(alone):
        right = max(right, padded[:, 0].max(), padded.prod(axis=1).sum() ** 0.5)
        x, y, bottom = 0.0, bottom + 2 * ROW_GAP * bool(roots), 0.0
        for node, (width, height) in zip(alone.tolist(), padded.tolist()):
            if x + width > right:
                x, y = 0.0, bottom
            centres[node] = (x, y) + sizes[node] / 2
            x, bottom = x + width, max(bottom, y + height)

    def curve(start: int, end: int) -> np.ndarray:
        a = centres[start] + np.array([sizes[start, 0] / 2, 0])
        b = centres[end] + np.array([-sizes[end, 0] / 2, 0])
        reach = (b - a) * (0.6, 0)
        return np.array([a, a + reach, b - reach, b])

    curves = [(curve(s, count + r), curve(count + r, o)) for r, (s, o) in enumerate(ends)]
    size = np.array([right, bottom])
    return GraphLayout(centres[:count], centres[count:], size, np.reshape(curves, (-1, 2, 4, 2)))


def place_tags(boxes: np.ndarray, sizes: np.ndarray, area: np.ndarray) -> np.ndarray | None:
    """(N, 2) centres of the tags of (N, 4) boxes, or None if they do not fit in `area`.

    A tag goes on its box's corner if it can, and else to the nearest free place.
    """
    centres, steps = np.zeros_like(sizes), np.linspace(0, 1, 40)
    grid = np.stack(np.meshgrid(steps, steps), axis=2).reshape(-1, 2)
    done: list[int] = []
    for index in (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).argsort(kind="stable"):  # small first
        (x1, y1, x2, y2), half = boxes[index], sizes[index] / 2
        if (sizes[index] > area).any():
            return None
        rows = y1 - half[1], y1 + half[1], y2 + half[1], y2 - half[1]
        corners = np.array([(x, y) for x in (x1 + half[0], x2 - half[0]) for y in rows])
        anywhere = half + grid * (area - 2 * half)
        nearest = np.linalg.norm(anywhere - corners[0], axis=1).argsort(kind="stable")
        places = np.concatenate([corners.clip(half, area - half), anywhere[nearest]])
        apart = abs(places[:, None] - centres[done]) >= half + sizes[done] / 2 + 1
        if not (free := apart.any(axis=2).all(axis=1)).any():
            return None
        centres[index] = places[free.argmax()]
        done.append(index)
    return centres
