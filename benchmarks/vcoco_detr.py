"""Rebuilds the table of relation models on DETR's boxes in docs/results.md.

    python benchmarks/vcoco_detr.py [--out DIR] [--seed 1]

Needs V-COCO under $DETECTRON2_DATASETS. Detections that DIR already has are not made again.
"""

import argparse
from pathlib import Path

from runs import figure, train, with_interval
from tabulate import tabulate

from sgg_d2 import open_dataset
from sgg_d2.cli import main as command

METHODS = {"Freq": "freq_detr", "RelDN": "reldn_detr_R18_FPN"}
COLUMNS = {
    "R@20": ("sgdet", "sg-benchmark-vg", "motifs/R@20"),
    "R@50": ("sgdet", "sg-benchmark-vg", "motifs/R@50"),
    "mR@20": ("sgdet", "tang", "mR@20"),
}


def detections(split: str, out: Path) -> list[str]:
    """The setting that names DETR's saved boxes."""
    file = str(out / f"detr_{split}.jsonl")
    detr = "--model", "facebook/detr-resnet-50", "--size", "416"
    if status := command(["detect", f"vcoco_{split}", *detr, "--out", file]):
        raise SystemExit(status)
    return [f"DATASETS.DETECTION_FILES_{split.upper()}", file]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and test on DETR's saved detections.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vcoco")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    files = [*detections("train", args.out), *detections("test", args.out)]
    truth, rows = open_dataset("vcoco_test"), []
    for name, config in METHODS.items():
        folder = train(f"VCOCO/{config}", args.out / f"{config}_seed{args.seed}", args.seed, *files)
        rows.append(
            [name, *(with_interval(truth, figure(truth, folder, x)) for x in COLUMNS.values())]
        )
    print(tabulate(rows, ["Method", *COLUMNS], "github"))


if __name__ == "__main__":
    main()
