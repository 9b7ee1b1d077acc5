"""Scoring predictions from any codebase under a published protocol."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..dataset import InMemoryDataset, SceneGraphDataset, in_one_vocabulary
from ..graph import SceneGraph
from ..utils.errors import InputError, abbreviate
from .parallel import feed
from .scorer import Scorer

__all__ = ["evaluate"]


def evaluate(
    truth: Iterable[SceneGraph],
    predictions: Iterable[SceneGraph],
    *,
    protocol: str | None = None,
    mode: str | None = None,
    k: Sequence[int] | None = None,
    per_predicate: bool = False,
    train: Iterable[SceneGraph] | None = None,
    zero_shot: Iterable[Sequence[str]] | None = None,
    ci: bool = False,
    seed: int = 0,
    workers: int = 1,
    progress: bool = False,
) -> dict[str, Any]:
    """Score predictions. The two sides are joined by image id and by name.

    Args:
        truth: a dataset from `open_dataset`, or graphs, which are then held in memory.
        predictions: a dataset, or any graphs; they are read once and not kept. Graphs without a
            vocabulary are taken to use the truth's.
        protocol: one of docs/protocols.md. By default the truth's format picks it.
        mode: what the model was given. Defaults to what the file states, else to "sgdet".
        k: the recalls' cut-offs, in place of the protocol's.
        per_predicate: add each predicate's recall in the protocols that define none.
        train, zero_shot: for "tang", the training set, whose label triples are not zero-shot; or
            else the names of subject, predicate and object of those that are.
        ci, seed: add a bootstrap 95% interval over images for the headline figures.
        workers: processes that share the reading of a large file. It changes no number.
        progress: show a bar, if standard error is a terminal.

    Returns:
        `{"protocol": ..., "mode": ..., "metrics": {key: fraction}, ...}`: see docs/evaluation.md.
    """
    truth = truth if isinstance(truth, SceneGraphDataset) else InMemoryDataset(truth)
    if isinstance(predictions, SceneGraphDataset):
        source, stated, vocabulary = str(predictions.path), predictions.mode, predictions.vocabulary
    else:
        source, stated = "the predictions", None
        vocabulary, predictions = in_one_vocabulary(predictions, None, fallback=truth.vocabulary)
    if mode and stated and mode != stated:
        raise InputError(f"{source}: these are {stated} predictions, not {mode}")
    options: dict = {"k": k, "per_predicate": per_predicate, "train": train, "zero_shot": zero_shot}
    scorer = Scorer(truth, vocabulary, protocol, mode or stated or "sgdet", **options)

    image_ids = feed(scorer, truth, predictions, workers, progress)
    if image_ids and truth.positions.keys().isdisjoint(image_ids):
        raise InputError(
            f"{source} and {truth.path} share no image: the predictions have the ids "
            f"{abbreviate(image_ids, 3)}, and the ground truth {abbreviate(truth.positions, 3) or 'none'}"
        )
    result = scorer.result(ci, seed)
    if not (mode or stated):
        result["warnings"].append("the predictions state no mode, so they are scored as sgdet")
    return result
