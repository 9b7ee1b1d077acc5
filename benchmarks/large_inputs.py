"""Rebuilds the table of large vocabularies and crowded images in docs/speed.md.

    python benchmarks/large_inputs.py [--out DIR]

Needs gqa-annotations under $DETECTRON2_DATASETS. Each command runs in a process of its own.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from tabulate import tabulate

from sgg_d2 import SceneGraph, Vocabulary, write_jsonl

BOXES = 2000


def write_crowd(path: Path, seed: int) -> None:
    """Write one image with BOXES boxes of one class, and as many triplets."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 900, (BOXES, 2))
    graph = SceneGraph.from_relations(
        random.integers(0, (BOXES, BOXES, 1), (BOXES, 3)),
        image_id="crowd",
        vocabulary=Vocabulary(["person"], ["next to"]),
        boxes=np.hstack([corners, corners + random.uniform(10, 100, (BOXES, 2))]),
        labels=np.zeros(BOXES),
        triplet_scores=random.random(BOXES),
    )
    write_jsonl(path, [graph])


def measure(command: str) -> tuple[float, float]:
    """Return the processor seconds and the peak megabytes of an sgg-d2 command."""
    line = [sys.executable, "-m", "sgg_d2", *command.split()]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"sgg-d2 {command} has failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure commands on large inputs.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/large_inputs")
    out = parser.parse_args().out
    write_crowd(out / "truth.jsonl", seed=0)
    write_crowd(out / "found.jsonl", seed=1)
    train, val = "gqa_graphs_train", "gqa_graphs_val"
    freq = f"--config-file configs/Base-Freq.yaml --out {out}/freq --overwrite"
    commands = {
        "count and test Freq on GQA": f"train {freq} --train {train} --val {val}",
        "`analyze --train` on GQA": f"analyze {val} {out}/freq --train {train}",
        f"`evaluate`, {BOXES:,} boxes": f"evaluate {out}/truth.jsonl {out}/found.jsonl",
        f"`analyze`, {BOXES:,} boxes": f"analyze {out}/truth.jsonl {out}/found.jsonl",
    }
    rows = [[name, *measure(command)] for name, command in commands.items()]
    print(
        tabulate(rows, ["", "Processor seconds", "Peak MB"], "github", floatfmt=("", ".1f", ".0f"))
    )


if __name__ == "__main__":
    main()
