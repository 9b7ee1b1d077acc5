"""Rebuilds the table of real-data results in docs/results.md.

    python benchmarks/vcoco_vrd.py [--out DIR] [--seeds 1 2 3]

Needs V-COCO and VRD under $DETECTRON2_DATASETS. Each row is a run of train_net.py.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).resolve().parent.parent
BASELINES = ["VRD/freq", "VRD/freq_overlap", "VCOCO/freq", "VCOCO/freq_overlap"]
TRAINED = "VCOCO/reldn_R18_FPN"
KEYS = [f"motifs/R@{k}" for k in (20, 50, 100)]


def measure(config: str, out: Path, seed: int | None = None) -> list[str | float]:
    """Train with `seed` and test or, without one, only test."""
    folder = out / (config if seed is None else f"{config}_seed{seed}")
    command = [sys.executable, str(ROOT / "train_net.py")]
    command += ["--config-file", str(ROOT / "configs" / f"{config}.yaml")]
    command += ["--eval-only"] if seed is None else ["SEED", str(seed)]
    start = time.perf_counter()
    subprocess.run([*command, "OUTPUT_DIR", str(folder)], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    (path,) = folder.glob("inference/*/predcls/metrics.json")
    metrics = json.loads(path.read_text())["metrics"]
    name = f"`{config}.yaml`" + ("" if seed is None else f", seed {seed}")
    return [name, *(100 * metrics[key] for key in KEYS), f"{seconds:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Rebuild the table of real-data results.")
    parser.add_argument("--out", type=Path, default="output/benchmarks")
    parser.add_argument("--seeds", type=int, nargs="*", default=[1])
    args = parser.parse_args()
    rows = [measure(config, args.out) for config in BASELINES]
    rows += [measure(TRAINED, args.out, seed) for seed in args.seeds]
    print(tabulate(rows, ["config", *KEYS, "whole command"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
