"""Rebuilds the table of all seven methods on V-COCO in docs/results.md.

    python benchmarks/vcoco_methods.py [--out DIR] [--seed 1]

Needs V-COCO under $DETECTRON2_DATASETS. Each row is a run of a config in configs/VCOCO/, and leaves
its predcls and forced predictions in DIR. The runs share the maps of their frozen ResNet.
"""

import argparse
from pathlib import Path
from typing import Any

import frozen_resnet
from tabulate import tabulate

from sgg_d2 import evaluate, open_dataset
from sgg_d2.data.catalog import load_dataset
from sgg_d2.engine import load_config
from sgg_d2.engine.quiet import run_quietly
from sgg_d2.model_zoo import config_path

METHODS = {
    "Freq": "freq",
    "Freq+Overlap": "freq_overlap",
    **{x: f"{x.lower()}_R18_FPN" for x in ("IMP", "MSDN", "GRCNN", "Motifs", "RelDN")},
}
# A column's mode, protocol and key.
COLUMNS = {
    "R@20": ("predcls", "sg-benchmark-vg", "motifs/R@20"),
    "R@50": ("predcls", "sg-benchmark-vg", "motifs/R@50"),
    "mR@20": ("predcls", "tang", "mR@20"),
    "Given pairs": ("forced", "vrd", "relationship/R@100"),
}


def train(config: str, folder: Path, seed: int, overrides: list[Any]) -> None:
    cfg = load_config(config_path(f"VCOCO/{config}.yaml"), overrides)
    cfg.OUTPUT_DIR, cfg.SEED = str(folder), seed
    if cfg.MODEL.RELATION_BACKBONE.NAME:
        cfg.MODEL.RELATION_BACKBONE.NAME = frozen_resnet.NAME
    run_quietly(cfg)


def cell(folder: Path, mode: str, protocol: str, key: str) -> str:
    predictions = open_dataset(folder / "inference/vcoco_test" / mode / "predictions.jsonl")
    result = evaluate(load_dataset("vcoco_test"), predictions, protocol=protocol, ci=True)
    low, high = result["intervals"][key]
    return f"{100 * result['metrics'][key]:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and test all seven methods on V-COCO.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vcoco")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rows = []
    for name, config in METHODS.items():
        folder = args.out / f"{config}_seed{args.seed}"
        train(config, folder, args.seed, ["TEST.RELATION_MODES", ("predcls", "forced")])
        rows.append([name, *(cell(folder, *column) for column in COLUMNS.values())])
    print(tabulate(rows, ["Method", *COLUMNS], "github"))


if __name__ == "__main__":
    main()
