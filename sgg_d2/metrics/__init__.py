"""Scoring predictions from any codebase under a published protocol."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from ..errors import InputError, located, some
from ..formats import SceneGraphDataset
from ..formats.stream import in_one_vocabulary
from ..graph import SceneGraph
from .scorer import Scorer

__all__ = ["evaluate"]


def evaluate(
    truth: SceneGraphDataset,
    predictions: Iterable[SceneGraph],
    *,
    protocol: str | None = None,
    mode: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Score predictions. The two sides are joined by image id and by name.

    Args:
        truth: from `open_dataset`.
        predictions: a dataset, or any graphs; they are read once. Graphs without a vocabulary
            are taken to use the truth's.
        protocol: "sg-benchmark-vg", the default.
        mode: what the model was given. Defaults to what the file states, else to "sgdet".
        progress: show a bar, if standard error is a terminal.

    Returns:
        `{"protocol": ..., "mode": ..., "metrics": {key: fraction}, ...}`: see docs/evaluation.md.
    """
    dataset = predictions if isinstance(predictions, SceneGraphDataset) else None
    source = "the predictions" if dataset is None else dataset.path
    stated = None if dataset is None else dataset.mode
    if mode and stated and mode != stated:
        raise InputError(f"{source}: these are {stated} predictions, not {mode}")
    vocabulary, graphs = in_one_vocabulary(predictions, None, fallback=truth.vocabulary)
    scorer = Scorer(truth, vocabulary, protocol, mode or stated or "sgdet")

    seen: dict[str, str] = {}
    total = None if dataset is None else len(dataset)
    shown: Iterator[SceneGraph] = tqdm(
        graphs, total=total, unit=" images", delay=1, leave=False, disable=not progress or None
    )
    for index, graph in enumerate(shown):
        place = f"prediction {index}" if dataset is None else dataset.place(index)
        if (first := seen.setdefault(graph.image_id, place)) != place:
            raise InputError(f"{place}: image id {graph.image_id!r} is already used at {first}")
        if (true_graph := truth.get(graph.image_id)) is not None:
            with located(place):
                scorer.add(true_graph, graph)
    if seen and not scorer.scored:
        raise InputError(
            f"{source} and {truth.path} share no image: the predictions have the ids "
            f"{some(seen, 3)}, and the ground truth {some(truth.positions, 3) or 'none'}"
        )

    result = scorer.result(images_not_in_truth=len(seen) - len(scorer.scored))
    if not (mode or stated):
        result["warnings"].append("the predictions state no mode, so they are labelled sgdet")
    return result
