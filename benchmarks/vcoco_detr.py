"""Rebuilds the table of relation models on DETR's boxes in docs/results.md.

    python benchmarks/vcoco_detr.py [--out DIR] [--seed 1]

Needs V-COCO under $DETECTRON2_DATASETS. Detections that DIR already has are not made again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate
from vcoco_methods import cell, train

METHODS = {"Freq": "freq_detr", "RelDN": "reldn_detr_R18_FPN"}
COLUMNS = {
    "R@20": ("sgdet", "sg-benchmark-vg", "motifs/R@20"),
    "R@50": ("sgdet", "sg-benchmark-vg", "motifs/R@50"),
    "mR@20": ("sgdet", "tang", "mR@20"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and test on DETR's saved detections.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vcoco")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    files = []
    for split in ("train", "test"):
        file = str(args.out / f"detr_{split}.jsonl")
        command = [
            "detect",
            f"vcoco_{split}",
            "--model",
            "facebook/detr-resnet-50",
            "--size",
            "416",
        ]
        subprocess.run([sys.executable, "-m", "sgg_d2", *command, "--out", file], check=True)
        files += [f"DATASETS.DETECTION_FILES_{split.upper()}", file]
    rows = []
    for name, config in METHODS.items():
        folder = args.out / f"{config}_seed{args.seed}"
        train(config, folder, args.seed, files)
        rows.append([name, *(cell(folder, *column) for column in COLUMNS.values())])
    print(tabulate(rows, ["Method", *COLUMNS], "github"))


if __name__ == "__main__":
    main()
