"""Draws what several models claim about photos, mixed, for a judge who cannot tell them apart."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from tabulate import tabulate

from sgg_d2 import SceneGraph

COLUMNS, ROWS = 5, 4
COLORS = "red", "cyan"  # of the subject's box and the object's
MARGIN = 0.35  # the context around the boxes, as a share of their longer side


class Claim(NamedTuple):
    """A triplet with its two boxes, or an attribute with its box."""

    photo: str
    text: str
    boxes: tuple[tuple[int, ...], ...]

    @property
    def kind(self) -> str:
        return "triplets" if len(self.boxes) == 2 else "attributes"


def claims_of(graph: SceneGraph) -> Iterator[Claim]:
    """Yield the graph's triplets and attributes."""
    photo = graph.image_path or ""
    boxes = [tuple(box) for box in graph.boxes.round().astype(int).tolist()]
    for x in graph.triplets():
        text = f"{x.subject} {x.predicate.upper()} {x.object}"
        yield Claim(photo, text, (boxes[x.subject_index], boxes[x.object_index]))
    for box, attribute in graph.attributes:
        text = f"{graph.names.objects[graph.labels[box]]} is {graph.names.attributes[attribute]}"
        yield Claim(photo, text, (boxes[box],))


def mixed_claims(graphs: Mapping[str, Iterable[SceneGraph]]) -> dict[Claim, list[str]]:
    """Return each distinct claim with the models that make it, shuffled within each kind."""
    models = defaultdict(list)
    for model, of_model in graphs.items():
        for claim in (claim for graph in of_model for claim in claims_of(graph)):
            models[claim].append(model)
    claims = sorted(models)
    random.Random(0).shuffle(claims)
    return {claim: models[claim] for claim in sorted(claims, key=lambda x: -len(x.boxes))}


def draw_sheets(claims: Iterable[Claim], folder: Path) -> None:
    """Draw the claims, numbered from 0, on sheets in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for sheet, numbered in enumerate(batched(enumerate(claims), COLUMNS * ROWS)):
        figure = Figure(figsize=(4 * COLUMNS, 3.6 * ROWS), layout="constrained")
        for cell, (number, claim) in enumerate(numbered, 1):
            axes = figure.add_subplot(ROWS, COLUMNS, cell)
            axes.set_title(f"{number}: {claim.text}", fontsize=16)
            axes.set_axis_off()
            photo = Image.open(claim.photo).convert("RGB")
            axes.imshow(photo)
            for (x1, y1, x2, y2), color in zip(claim.boxes, COLORS):
                axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color, lw=2))
            corners = np.reshape(claim.boxes, (-1, 2))
            margin = MARGIN * np.ptp(corners, axis=0).max() + 10
            left, top = np.maximum(corners.min(axis=0) - margin, 0)
            right, bottom = np.minimum(corners.max(axis=0) + margin, photo.size)
            axes.set(xlim=(left, right), ylim=(bottom, top))
        figure.savefig(folder / f"sheet{sheet:02}.png", dpi=95)


def verdict_table(claims: dict[Claim, list[str]], wrong: Collection[int], photos: int) -> str:
    """Count each model's true claims, given the numbers of those that were judged wrong."""
    verdicts = defaultdict(list)
    for number, (claim, models) in enumerate(claims.items()):
        for model in models:
            verdicts[claim.kind, model].append(number not in wrong)
    rows = [
        [*key, len(are_true), len(are_true) / photos, sum(are_true), 100 * np.mean(are_true)]
        for key, are_true in sorted(verdicts.items())
    ]
    return tabulate(rows, ["", "Model", "Shown", "A photo", "True", "%"], "github", floatfmt=".1f")
