"""How fast is `predict` on a CPU? Rebuilds those tables of docs/speed.md.

    python benchmarks/predict_speed.py [--tables image agreement stages start] [--count 12]

It needs V-COCO and gqa-photos under $DETECTRON2_DATASETS. Each ratio is measured within one run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tabulate import tabulate

from sgg_d2 import SceneGraph, SceneGraphPredictor, evaluate, open_dataset
from sgg_d2.metrics.matching import pairwise_iou
from sgg_d2.modeling.backbones.owl import PRECISIONS, fastest_precision
from sgg_d2.utils.hub import pretrained_arguments

DETR = "facebook/detr-resnet-50"
Graphs = list[SceneGraph]


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def sgg_d2(*arguments: object, cores: int = 0) -> float:
    """Run a command in a new process, and return its seconds.

    With `cores`, it runs on only that many, and each of its processes has one thread.
    """
    allowed = sorted(os.sched_getaffinity(0))[: cores or None]
    command = ["taskset", "-c", ",".join(map(str, allowed)), sys.executable, "-m", "sgg_d2"]
    command += map(str, arguments)
    env = os.environ | ({"OMP_NUM_THREADS": "1"} if cores else {})
    return seconds(partial(subprocess.run, command, env=env, check=True, capture_output=True))


def load_models(onnx: Path) -> dict[str, SceneGraphPredictor]:
    load = SceneGraphPredictor.from_pretrained
    models = {x: load(overrides=["MODEL.OWL.PRECISION", x]) for x in PRECISIONS}
    return models | {"ONNX": load(onnx)}


def eager_detr() -> Callable[[np.ndarray], Any]:
    """Return DETR as the guide of `transformers` runs it, at 480 x 640."""
    source = pretrained_arguments(DETR)
    model = transformers.AutoModelForObjectDetection.from_pretrained(**source).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(**source)

    @torch.no_grad()
    def detect(image: np.ndarray) -> Any:
        outputs = model(**processor(image, do_resize=False, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, 0.9, [image.shape[:2]])

    return detect


def arrays(truth: Graphs) -> list[np.ndarray]:
    return [np.array(Image.fromarray(x.read_image()).resize((640, 480))) for x in truth]


def image_table(truth: Graphs, onnx: Path) -> list[list]:
    """Time each precision on 480 x 640 images, by turns, so that a slow spell falls on all."""
    models: dict[str, Any] = {"DETR": eager_detr(), **load_models(onnx)}
    times = dict.fromkeys(models, 0.0)
    for number, image in enumerate(arrays([truth[0], *truth])):
        for name, model in models.items():
            times[name] += seconds(partial(model, image)) * (number > 0)  # the first one warms up
    print(f"The default here is {fastest_precision()}.")
    return [[name, 1000 * x / len(truth), x / times["DETR"]] for name, x in times.items()]


def count_shared(first: SceneGraph, second: SceneGraph) -> int:
    """Count the triplets of `first` that `second` has too, with the same names and like boxes."""
    same = pairwise_iou(first.boxes, second.boxes, extra=0) >= 0.5
    same &= first.labels[:, None] == second.labels
    return sum(
        any(p == q and same[s, t] and same[o, u] for t, u, q in second.relations)
        for s, o, p in first.relations
    )


def agreement_table(truth: Graphs, onnx: Path) -> list[list]:
    """Compare each precision's triplets with float32's, and give its weighted box AP50."""
    rows = []
    exact: list[SceneGraph] = []
    for name, model in load_models(onnx).items():
        found = [replace(model(x.image_path), image_id=x.image_id) for x in truth]
        exact = exact or found
        shared, total = sum(map(count_shared, exact, found)), sum(len(x.predicates) for x in exact)
        ap = evaluate(truth, found, protocol="sg-benchmark-vg")["metrics"]["objects/wmAP"]
        rows.append([name, f"{shared} of {total}", 100 * shared / total, 100 * ap])
    return rows


def stages_table(truth: Graphs, onnx: Path) -> list[list]:
    """Time the default model's parts, in milliseconds."""
    predictor: Any = SceneGraphPredictor.from_pretrained()
    images, model = arrays(truth), predictor.model
    predictor(images[0])
    times: dict[str, float] = {}

    def clock(name: str, sign: int, *_: Any) -> None:
        times[name] = times.get(name, 0) + sign * time.perf_counter()

    parts = {"backbone": model.backbone, "class head": model.detector}
    for name, part in (parts | {"other heads": model.roi_heads.relation_head}).items():
        part.register_forward_pre_hook(partial(clock, name, -1))
        part.register_forward_hook(partial(clock, name, 1))
    total = sum(seconds(partial(predictor, image)) for image in images)
    times["the rest"] = total - sum(times.values())
    return [[name, 1000 * x / len(images)] for name, x in times.items()]


def start_table(truth: Graphs, onnx: Path) -> list[list]:
    """Time whole commands, in seconds: the first graph, and all images on one core and on two."""
    paths = [x.image_path for x in truth]
    flags = "--pictures", "none", "--quiet", "--overwrite", "--out", onnx.with_name("out")
    first = partial(sgg_d2, "predict", paths[0], *flags)
    whole = partial(sgg_d2, "predict", *paths, *flags)
    return [
        ["the first graph", min(first(), first())],
        ["the first graph from ONNX", min(first("--model", onnx) for _ in range(2))],
        [f"{len(paths)} images on one core", whole(cores=1)],
        ["the same in two processes", whole("--num-gpus", 2, cores=2)],
    ]


def main() -> None:
    tables = {
        "image": (image_table, "gqa_photos_val", 12, ["ms", "Share of DETR's"]),
        "agreement": (agreement_table, "vcoco_val", None, ["Same triplets", "%", "Box AP"]),
        "stages": (stages_table, "gqa_photos_val", 12, ["ms"]),
        "start": (start_table, "gqa_photos_train", 512, ["Seconds"]),
    }
    parser = argparse.ArgumentParser(description="Time the default model on a CPU.")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--count", type=int, help="the number of images")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        onnx = Path(folder, "default.onnx")
        sgg_d2("export", "default", "--out", onnx)
        print(f"The ONNX file has {onnx.stat().st_size / 1e6:.0f} MB.")
        for function, name, count, headers in map(tables.__getitem__, args.tables):
            rows = function(list(open_dataset(name))[: args.count or count], onnx)
            print(tabulate(rows, headers, "github", floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
