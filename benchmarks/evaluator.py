"""Rebuilds the evaluator's tables of speed and memory in docs/speed.md.

    python benchmarks/evaluator.py tsv       # the command, beside only parsing the file
    python benchmarks/evaluator.py memory    # beside sgbench: pip install --no-deps sgbench
    python benchmarks/evaluator.py streams   # peak memory

Images are generated at the size of VG150's test set. The files take about 1.3 GB under --out.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import orjson
from tabulate import tabulate

from sgg_d2 import SceneGraph, Vocabulary, evaluate, open_dataset, write_jsonl, write_tsv

IMAGES, TRUE_BOXES, TRUE_RELATIONS, DETECTIONS, PAIRS = 26_446, 12, 7, 80, 100
CLASSES, PREDICATES, CUTOFFS = 150, 50, (20, 50, 100)
NAMES = Vocabulary([f"class {i}" for i in range(CLASSES)], [f"pred {i}" for i in range(PREDICATES)])
ALL_PAIRS = np.argwhere(~np.eye(DETECTIONS, dtype=bool))
REPEATS = 3


def _skewed(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Ids with a long tail, so that many predictions share their labels with true triplets."""
    return (count * rng.random(size) ** 3).astype(np.int64)


def _boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corners = rng.uniform(0, 400, (count, 2))
    return np.hstack([corners, corners + rng.uniform(20, 200, (count, 2))])


def true_graph(index: int) -> SceneGraph:
    rng = np.random.default_rng([0, index])
    subjects = rng.integers(TRUE_BOXES, size=TRUE_RELATIONS)
    objects = (subjects + rng.integers(1, TRUE_BOXES, size=TRUE_RELATIONS)) % TRUE_BOXES
    return SceneGraph.from_relations(
        np.column_stack([subjects, objects, _skewed(rng, PREDICATES, TRUE_RELATIONS)]),
        vocabulary=NAMES,
        image_id=str(index),
        width=800,
        height=600,
        boxes=_boxes(rng, TRUE_BOXES).round(),
        labels=_skewed(rng, CLASSES, TRUE_BOXES),
    )


def prediction(truth: SceneGraph, pair_count: int = PAIRS) -> SceneGraph:
    """Three noisy copies of each true box among the detections; most true pairs among the pairs."""
    rng = np.random.default_rng([1, int(truth.image_id)])
    boxes, labels = _boxes(rng, DETECTIONS), _skewed(rng, CLASSES, DETECTIONS)
    copies = 3 * TRUE_BOXES
    boxes[:copies] = np.tile(truth.boxes, (3, 1)) + rng.normal(0, 6, (copies, 4))
    labels[:copies] = np.where(rng.random(copies) < 0.9, np.tile(truth.labels, 3), labels[:copies])
    s, o, predicates = truth.relations.T
    true_rows = s * (DETECTIONS - 1) + o - (o > s)
    rows = np.union1d(true_rows, rng.choice(len(ALL_PAIRS), pair_count, replace=False))
    surplus = rng.choice(np.setdiff1d(rows, true_rows), len(rows) - pair_count, replace=False)
    rows = np.setdiff1d(rows, surplus)
    probs = rng.random((pair_count, PREDICATES + 1), dtype=np.float32) ** 8
    probs[rows.searchsorted(true_rows), predicates] += 2 * rng.random(len(s), dtype=np.float32)
    probs /= probs.sum(axis=1, keepdims=True)

    scores, pairs = rng.uniform(0.05, 1, DETECTIONS).astype(np.float32), ALL_PAIRS[rows]
    triplet_scores = scores[pairs].prod(axis=1) * probs[:, :-1].max(axis=1)
    order = np.argsort(-triplet_scores)
    return SceneGraph(
        vocabulary=NAMES,
        image_id=truth.image_id,
        boxes=boxes.astype(np.float32),
        labels=labels,
        scores=scores,
        pairs=pairs[order],
        predicate_probs=probs[order],
        triplet_pairs=np.arange(pair_count),
        predicates=probs[order, :-1].argmax(axis=1),
        triplet_scores=triplet_scores[order],
    )


def best_times(*jobs: Callable[[], object]) -> list[float]:
    """Each job's best of a few runs, taken in turns so that all see the same machine."""
    times = [[_seconds(job) for job in jobs] for _ in range(REPEATS)]
    return [min(column) for column in zip(*times)]


def _seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def repeated(graphs: list[SceneGraph], count: int) -> Iterator[SceneGraph]:
    """A pool of distinct images, over and over, because making them is slow."""
    return (replace(graphs[i % len(graphs)], image_id=str(i)) for i in range(count))


def in_memory() -> list[list[str]]:
    import sgbench

    truth = [true_graph(index) for index in range(IMAGES)]
    predictions = [prediction(graph) for graph in truth]
    # sgbench takes triplets that are already ranked. Ours does the ranking in its measured time.
    given = [(t, p, t.relations, p.relations) for t, p in zip(truth, predictions)]

    def theirs() -> None:
        for t, p, true_triplets, triplets in given:
            mapping = sgbench.match_instances(t.boxes, t.labels, p.boxes, p.labels)
            matched = sgbench.remap_triplets(mapping, triplets)
            for k in CUTOFFS:
                for mean in (False, True):
                    sgbench.recall(k, mean, true_triplets, matched, PREDICATES)

    def ours() -> None:
        evaluate(truth, predictions, protocol="tang", mode="sgdet", train=truth[: len(truth) // 25])

    a, b = best_times(theirs, ours)
    return [
        ["in memory: sgbench, R and mR", _per_image(a, len(truth))],
        ["in memory: the whole `tang` family", f"{_per_image(b, len(truth))}; {b / a:.2f} of that"],
    ]


def from_tsv(folder: Path) -> list[list[str]]:
    pool = [true_graph(index) for index in range(500)]
    write_tsv(folder / "truth.yaml", repeated(pool, IMAGES))
    write_tsv(folder / "predictions.tsv", repeated(list(map(prediction, pool)), IMAGES))

    def parse() -> None:
        with open(folder / "predictions.tsv", "rb", buffering=1 << 20) as file:
            for line in file:
                orjson.loads(line.partition(b"\t")[2])

    def command(*flags: str) -> Callable[[], object]:
        files = [str(folder / "truth.yaml"), str(folder / "predictions.tsv")]
        arguments = [sys.executable, "-m", "sgg_d2", "evaluate", *files, *flags]
        return lambda: subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)

    variants = [("--protocol", "tang"), (), ("--protocol", "tang", "--workers", "1")]
    base, *times = best_times(parse, *(command(*flags) for flags in variants))
    size = (folder / "predictions.tsv").stat().st_size / 1e9
    return [[f"TSV of {size:.1f} GB: orjson alone", _per_image(base, IMAGES)]] + [
        [
            f"TSV: `{' '.join(['evaluate', *flags])}`",
            f"{_per_image(x, IMAGES)}; {x / base:.2f} times that",
        ]
        for flags, x in zip(variants, times)
    ]


def _per_image(seconds: float, images: int) -> str:
    return f"{seconds:.1f} s, {1000 * seconds / images:.3f} ms an image"


def stream(folder: Path, images: int, pair_count: int, protocol: str) -> None:
    """Run in a process of its own, so that the peak memory is this run's."""
    pool = [true_graph(index) for index in range(500 if pair_count == PAIRS else 25)]
    predicted = [prediction(graph, pair_count) for graph in pool]
    path = folder / f"truth_{images}.jsonl"
    if not path.exists():
        write_jsonl(path, repeated(pool, images))
    graphs = repeated(predicted, images)
    seconds = _seconds(lambda: evaluate(open_dataset(path), graphs, protocol=protocol))
    peak = next(x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    print(json.dumps([seconds, int(peak.split()[1]) / 1024]))


def streams(folder: Path) -> Iterator[list[str]]:
    runs = [(n, PAIRS, p) for p in ("tang", "sg-benchmark-vg") for n in (IMAGES, 10 * IMAGES)]
    for run in [*runs, (1000, len(ALL_PAIRS), "tang")]:
        command = [
            sys.executable,
            __file__,
            "streams",
            "--out",
            str(folder),
            "--stream",
            *map(str, run),
        ]
        seconds, megabytes = json.loads(subprocess.check_output(command))
        title = "generator: {:,} images, {:,} pairs, `{}`".format(*run)
        yield [title, f"{_per_image(seconds, run[0])}; peak {megabytes:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the evaluator's speed and memory.")
    parser.add_argument("part", choices=["tsv", "memory", "streams"])
    parser.add_argument("--out", type=Path, default="output/benchmarks/evaluator")
    parser.add_argument("--stream", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.stream:
        stream(args.out, int(args.stream[0]), int(args.stream[1]), args.stream[2])
        return
    parts: dict[str, Callable] = {
        "tsv": from_tsv,
        "memory": lambda _: in_memory(),
        "streams": streams,
    }
    print(tabulate(parts[args.part](args.out), ["run", "measured"], "github"))


if __name__ == "__main__":
    main()
