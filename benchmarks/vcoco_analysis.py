"""Rebuilds the tables of docs/analysis.md.

    python benchmarks/vcoco_analysis.py [--out DIR]

Needs V-COCO under $DETECTRON2_DATASETS. It takes the runs and detections that vcoco_methods.py,
pair_transformer.py and vcoco_detr.py left in DIR, and makes those that are missing.
"""

import argparse
from pathlib import Path

import vcoco_methods
from runs import train
from vcoco_detr import detections

from sgg_d2.checkpoint.load import pretrained_config
from sgg_d2.cli import main as command
from sgg_d2.engine.run import run_quietly


def main() -> None:
    parser = argparse.ArgumentParser(description="The paper's Tables 4, 7 and 8, on V-COCO.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/vcoco")
    out = parser.parse_args().out
    methods = {x: y for x, y in vcoco_methods.METHODS.items() if x != "Freq+Overlap"}
    runs = {name: vcoco_methods.run(config, out, 1) for name, config in methods.items()}
    runs["PairTransformer"] = train("VCOCO/pair_transformer_R18", out / "pair_transformer_seed1", 1)
    on_detr = [*detections("test", out), "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7]
    common = "--k", "20", "--format", "markdown"
    for name in list(runs)[1:]:
        cfg = pretrained_config(runs[name], [*on_detr, "TEST.RELATION_MODES", "sgdet"])
        cfg.DATASETS.TEST, cfg.OUTPUT_DIR = ("vcoco_test",), str(runs[name] / "detr")
        run_quietly(cfg, eval_only=True)
        files = str(runs[name]), cfg.OUTPUT_DIR
        command(["analyze", "vcoco_test", *files, "--train", "vcoco_train", *common])
    command(["compare", "vcoco_test", *map(str, runs.values()), *common, "--names", *runs])


if __name__ == "__main__":
    main()
