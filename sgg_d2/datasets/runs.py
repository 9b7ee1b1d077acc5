"""Prediction files under short names, read beside their ground truth."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..dataset import SceneGraphDataset
from ..graph import MODES, SceneGraph
from ..utils.errors import InputError, abbreviate, located
from ..vocabulary import Vocabulary
from .open import SUFFIXES, open_predictions


@dataclass
class Run:
    """One file of predictions. `names` has the truth's ids first."""

    name: str
    mode: str
    predictions: SceneGraphDataset
    names: Vocabulary

    @property
    def limit(self) -> int | None:
        """How many triplets of an image the file keeps: 0 for all, None if it does not say."""
        stated = (self.predictions.made_with or {}).get("triplets_per_image")
        return 0 if self.mode == "forced" else stated

    def of(self, truth: SceneGraph) -> SceneGraph:
        """The prediction for an image, in the ids of `names` and the truth's units."""
        row = self.predictions.positions.get(truth.image_id)
        if row is None:
            return SceneGraph.empty(vocabulary=self.names, image_id=truth.image_id)
        graph = self.predictions[row]
        with located(self.predictions.place(row)):
            return graph.with_vocabulary(self.names).in_units_of(truth)


def gaps(truth: SceneGraphDataset, runs: Iterable[Run]) -> list[str]:
    """A note for each file that lacks images of the truth."""
    counts = ((run, len(truth.positions.keys() - run.predictions.positions.keys())) for run in runs)
    return [
        f"{run.name} has no {run.mode} prediction for {count:,} of the {len(truth.positions):,} "
        "images"
        for run, count in counts
        if count
    ]


def files_in(source: Path) -> list[Path]:
    """A file itself, or the files of each mode in a run's folder or in one of its tests'."""
    if not source.is_dir():
        return [source]
    patterns = [f"{'*/' * depth}predictions.jsonl" for depth in range(2)]
    patterns += [f"{start}*/*/predictions.jsonl" for start in ("", "inference/")]
    found = next(filter(None, (sorted(source.glob(pattern)) for pattern in patterns)), [])
    if len(tests := {file.parent.parent for file in found}) > 1:
        raise InputError(f"{source} has several tests; name one of {abbreviate(sorted(tests))}")
    if not found and any((source / name).exists() for name in ("config.yaml", "inference")):
        raise InputError(f"{source}: this run has no predictions yet")
    return found or [source]


def open_runs(
    truth: SceneGraphDataset,
    sources: Sequence[Path],
    mode: str | None = None,
    names: Sequence[str] | None = None,
) -> list[list[Run]]:
    """For each source, its files in the order of MODES. `mode` picks one, or names a file's."""
    if names and len(names) != len(sources):
        raise InputError(f"there are {len(names)} names for {len(sources)} predictions")
    opened = [[open_predictions(file, truth) for file in files_in(x)] for x in sources]
    vocabulary = truth.vocabulary
    for file in (file for files in opened for file in files):
        _check_shared_images(truth, file)
        vocabulary = vocabulary.union(file.vocabulary)
    result = []
    for name, source, files in zip(names or short_names(sources), sources, opened):
        runs = [Run(name, x.mode or mode or "sgdet", x, vocabulary) for x in files]
        if mode and mode not in (modes := [run.mode for run in runs]):
            raise InputError(f"{source}: these are {abbreviate(modes)} predictions, not {mode}")
        runs = [run for run in runs if mode in (None, run.mode)]
        result.append(sorted(runs, key=lambda run: MODES.index(run.mode)))
    return result


def one_mode(sources: list[list[Run]]) -> list[Run]:
    """Each source's run in the first mode that all have, or else its own first."""
    shared = [x for x in MODES if all(any(run.mode == x for run in runs) for runs in sources)]
    return [next(run for run in runs if run.mode in (shared[:1] or MODES)) for runs in sources]


def _check_shared_images(truth: SceneGraphDataset, predictions: SceneGraphDataset) -> None:
    """It stops at the first, so that the viewer need not read all of the truth."""
    ids = map(truth._read_id, range(len(truth)))
    if len(predictions) and not any(image_id in predictions.positions for image_id in ids):
        raise InputError(f"{predictions.path} and {truth.path} share no image")


def short_names(paths: Sequence[Path]) -> list[str]:
    """A run's folder or a file's stem, with as many folders before it as tell them apart."""
    parts = []
    for path in (Path(os.path.abspath(x)) for x in paths):
        while path.suffix.lower() in (*SUFFIXES, ".tsv", ".gz"):
            path = path.with_suffix("")
        tested = [x for x in (path, *path.parents)[:4] if x.name == "inference"]
        parts.append((tested[0].parent if tested else path).parts[1:])
    for depth in range(1, 4):
        names = ["/".join(own[-depth:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{'/'.join(own[-1:])} {number}" for number, own in enumerate(parts, start=1)]


def true_graphs(truth: SceneGraphDataset) -> Iterator[SceneGraph]:
    """Each image once, with a progress bar on a terminal."""
    bar = {"unit": " images", "delay": 1, "leave": False, "disable": None}
    yield from tqdm(truth.distinct(), total=len(truth.positions), **bar)
