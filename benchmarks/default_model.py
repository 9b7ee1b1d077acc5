"""Rebuilds the figures of the default model's card.

    python benchmarks/default_model.py [--out DIR]

Needs VRD, V-COCO and vrd-photos under $DETECTRON2_DATASETS. It scores the bundle that ships on both
test splits, and draws the 30 test photos whose triplets the card counts. Judging those is by eye.
"""

import argparse
from pathlib import Path

from sgg_d2 import open_dataset, write_jsonl
from sgg_d2.checkpoint.load import pretrained_config
from sgg_d2.cli import main as command
from sgg_d2.config.loading import config_path
from sgg_d2.datasets.builtin import datasets_root
from sgg_d2.engine.run import run_quietly
from sgg_d2.transforms.renaming import read_merges, with_merged_predicates
from sgg_d2.utils.files import read_json


def recalls(out: Path) -> None:
    merges = read_merges(config_path("Default/predicates.txt"))
    for name in ("vrd_test", "vcoco_test"):
        vocabulary, graphs = with_merged_predicates(open_dataset(name), merges)
        write_jsonl(file := out / f"{name}.jsonl", graphs, vocabulary=vocabulary)
        cfg = pretrained_config("default", ["TEST.PROTOCOL", "tang"])
        cfg.DATASETS.TEST, cfg.OUTPUT_DIR = (str(file),), str(out)
        run_quietly(cfg, eval_only=True)
        found = read_json(out / "inference" / name / "predcls/metrics.json")["metrics"]
        print(name, *(f"{key} {100 * found[key]:.1f}" for key in ("R@20", "R@50", "mR@50")))


def photos() -> list[str]:
    """Some of VRD's are in V-COCO's training part, and those are left out."""
    folder, trained = datasets_root() / "vrd-photos", open_dataset("vcoco_train").positions
    about = read_json(folder / "image_info.json")
    vrd = [x.image_path or "" for x in open_dataset(folder / "annotations_test.json")]
    vrd = [path for path in vrd if str(about[Path(path).name]["coco_id"]) not in trained]
    return [*(x.image_path or "" for x in open_dataset("vcoco_test")[6::13]), *vrd[1::2][:10]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the default model, and draw test photos.")
    parser.add_argument("--out", type=Path, default="output/benchmarks/default")
    out = parser.parse_args().out
    recalls(out)
    command(["predict", *photos(), "--out", str(out / "photos")])


if __name__ == "__main__":
    main()
