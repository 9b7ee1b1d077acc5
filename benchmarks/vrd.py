"""Rebuilds the table of VRD results in docs/results.md.

    python benchmarks/vrd.py [--out DIR]

Needs VRD under $DETECTRON2_DATASETS. Each row is a run of a config in configs/VRD/.
"""

import argparse
from pathlib import Path

from tabulate import tabulate

from sgg_d2.engine import load_config
from sgg_d2.engine.quiet import run_quietly
from sgg_d2.files import read_json
from sgg_d2.model_zoo import config_path

METHODS = {"Freq": "freq", "Freq+Overlap": "freq_overlap"}
CUTOFFS = (20, 50, 100)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score both frequency baselines on VRD.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vrd")
    out, rows = parser.parse_args().out, []
    for name, config in METHODS.items():
        cfg = load_config(config_path(f"VRD/{config}.yaml"), ["OUTPUT_DIR", str(out / config)])
        run_quietly(cfg, eval_only=True)
        metrics = read_json(out / config / "inference/vrd_test/predcls/metrics.json")["metrics"]
        rows.append([name, *(100 * metrics[f"motifs/R@{k}"] for k in CUTOFFS)])
    print(tabulate(rows, ["Method", *(f"R@{k}" for k in CUTOFFS)], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
