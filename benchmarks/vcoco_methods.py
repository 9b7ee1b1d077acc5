"""Rebuilds the table of the paper's seven methods on V-COCO in docs/results.md.

    python benchmarks/vcoco_methods.py [--out DIR] [--seed 1]

Needs V-COCO under $DETECTRON2_DATASETS. Each row is a run of a config in configs/VCOCO/, and leaves
its predcls and forced predictions in DIR.
"""

import argparse
from pathlib import Path

from runs import figure, train, with_interval
from tabulate import tabulate

from sgg_d2 import open_dataset

METHODS = {
    "Freq": "freq",
    "Freq+Overlap": "freq_overlap",
    **{x: f"{x.lower()}_R18_FPN" for x in ("IMP", "MSDN", "GRCNN", "Motifs", "RelDN")},
}
COLUMNS = {
    "R@20": ("predcls", "sg-benchmark-vg", "motifs/R@20"),
    "R@50": ("predcls", "sg-benchmark-vg", "motifs/R@50"),
    "mR@20": ("predcls", "tang", "mR@20"),
    "Given pairs": ("forced", "vrd", "relationship/R@100"),
}


def run(config: str, out: Path, seed: int) -> Path:
    modes = "TEST.RELATION_MODES", ("predcls", "forced")
    return train(f"VCOCO/{config}", out / f"{config}_seed{seed}", seed, *modes)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and test all seven methods on V-COCO.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vcoco")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    truth, rows = open_dataset("vcoco_test"), []
    for name, config in METHODS.items():
        folder = run(config, args.out, args.seed)
        rows.append(
            [name, *(with_interval(truth, figure(truth, folder, x)) for x in COLUMNS.values())]
        )
    print(tabulate(rows, ["Method", *COLUMNS], "github"))


if __name__ == "__main__":
    main()
