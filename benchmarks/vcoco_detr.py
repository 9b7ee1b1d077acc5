"""Rebuilds the tables of relation models on DETR's boxes, in docs/results.md and docs/analysis.md.

    python benchmarks/vcoco_detr.py [--out DIR] [--seed 1]

Needs V-COCO under $DETECTRON2_DATASETS. Detections that DIR already has are not made again.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from runs import figure, train, with_interval
from tabulate import tabulate

from sgg_d2 import open_dataset

METHODS = {
    "Freq": "freq_detr",
    "RelDN": "reldn_detr_R18_FPN",
    "PairTransformer": "pair_transformer_detr_R18",
}
COLUMNS = {
    "R@20": ("sgdet", "sg-benchmark-vg", "motifs/R@20"),
    "R@50": ("sgdet", "sg-benchmark-vg", "motifs/R@50"),
    "mR@20": ("sgdet", "tang", "mR@20"),
}
DETR = "--model", "facebook/detr-resnet-50", "--size", "416"
EVERYTHING = "TEST.RELATION_MODES", ("sgdet", "predcls", "forced"), "TEST.TRIPLETS_PER_IMAGE", 0


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "sgg_d2", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and test on DETR's saved detections.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vcoco")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    files = []
    for split in ("train", "test"):
        file = str(args.out / f"detr_{split}.jsonl")
        command("detect", f"vcoco_{split}", *DETR, "--out", file)
        files += [f"DATASETS.DETECTION_FILES_{split.upper()}", file]
    truth, rows = open_dataset("vcoco_test"), []
    for name, config in METHODS.items():
        folder = args.out / f"{config}_seed{args.seed}"
        train(f"VCOCO/{config}", folder, args.seed, *files, *EVERYTHING)
        rows.append(
            [name, *(with_interval(truth, figure(truth, folder, x)) for x in COLUMNS.values())]
        )
        if name != "Freq":
            command("analyze", "vcoco_test", folder, "--train", "vcoco_train", "--k", 20)
    print(tabulate(rows, ["Method", *COLUMNS], "github"))


if __name__ == "__main__":
    main()
