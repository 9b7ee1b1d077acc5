"""Rebuilds the table in docs/results.md of where each head loses its score. It needs V-COCO.

    python benchmarks/vcoco_analysis.py OUT

It takes the runs with seed 1 that vcoco_heads.py left in OUT, and makes those that are missing.
The table has a row of each `analyze`, and Freq's row of the similarity in `compare`.
"""

import argparse
from pathlib import Path

from runs import train
from vcoco_detr import detections
from vcoco_heads import HEADS

from sgg_d2.checkpoint.load import pretrained_config
from sgg_d2.cli import main as command
from sgg_d2.engine.run import run_quietly


def test_in_other_modes(run: Path, settings: list[object]) -> str:
    """Test a run on DETR's boxes and on the true pairs, and return the folder of the results."""
    cfg = pretrained_config(run, [*settings, "TEST.RELATION_MODES", ("sgdet", "forced")])
    cfg.DATASETS.TEST = ("vcoco_test",)
    cfg.OUTPUT_DIR = f"{run}_other_modes"
    run_quietly(cfg, eval_only=True)
    return cfg.OUTPUT_DIR


def main() -> None:
    parser = argparse.ArgumentParser(description="The paper's Tables 4, 7 and 8, on V-COCO.")
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    runs = {"freq": train("VCOCO/freq", out / "freq", 1)}
    runs |= {x: train(f"VCOCO/{x}_DINOv2", out / f"{x}_seed1", 1) for x in HEADS}
    on_detr = [*detections("test", out), "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7]
    tests = {name: test_in_other_modes(run, on_detr) for name, run in runs.items()}
    common = "--k", "20", "--format", "markdown"
    for name in HEADS:
        folders = str(runs[name]), tests[name]
        command(["analyze", "vcoco_test", *folders, "--train", "vcoco_train", *common])
    command(["compare", "vcoco_test", *tests.values(), *common, "--names", *tests])


if __name__ == "__main__":
    main()
