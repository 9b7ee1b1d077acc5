"""Exports equal the eager model, at other sizes than the traced ones."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import ROOT
from tiny_models import (
    BLIND,
    DECOUPLED,
    GIVEN,
    HEAD,
    VARIANTS,
    assert_same_ranking,
    decisive_model,
    tiny_config,
)

from sgg_d2 import InputError
from sgg_d2.export.onnx import export_onnx
from sgg_d2.modeling.relation.predictors import PairTransformer

OURS = {f"{HEAD}.NAME": "PairTransformer"}
PAPER = {**VARIANTS["legacy_fpn"], f"{HEAD}.OVERLAP_FILTER": True, f"{HEAD}.USE_BIAS": True}
CASES = {
    **{x: {**GIVEN, f"{HEAD}.NAME": x} for x in ("Freq", "IMP", "MSDN", "GRCNN", "RelDN")},
    "PairTransformer": {**GIVEN, **OURS, **DECOUPLED},
    "no pixels, adjusted": {**BLIND, "TEST.LOGIT_ADJUSTMENT": 0.5, f"{HEAD}.RANKING": "top2"},
    "the paper's GRCNN": {**PAPER, f"{HEAD}.GRCNN.PAIRS_TEST": 9},
    "the paper's MSDN, refined": {**PAPER, f"{HEAD}.NAME": "MSDN", f"{HEAD}.REFINE_LABELS": True},
}


def exported(path, *settings, whole=False):
    model = decisive_model(*settings, {"MODEL.ATTRIBUTE_ON": False})
    model.roi_heads.relation_head.predicate_counts = [1, 20, 3, 400, 50]
    export_onnx(model, tiny_config(*settings), path, whole)
    return model, onnxruntime.InferenceSession(path)


def run(session, **values):
    outputs = session.run(None, {x.name: values[x.name].numpy() for x in session.get_inputs()})
    return {x.name: torch.from_numpy(value) for x, value in zip(session.get_outputs(), outputs)}


def eager(model, image, **more):
    channels = image.permute(2, 0, 1)
    with torch.no_grad():
        x = {"image": channels.flip(0) if model.input_format == "BGR" else channels, **more}
        return model([x])[0]


def assert_same_triplets(found, relations):
    assert_same_ranking(found["triplets"], found["triplet_scores"], relations)


@pytest.mark.parametrize("name", CASES)
def test_the_relation_stage(name, tmp_path):
    model, session = exported(tmp_path / "a.onnx", CASES[name])
    apart = torch.tensor([[0.0, 0, 9, 9], [20, 20, 30, 30]])
    for count, size in (
        (0, (40, 50)),
        (1, (64, 33)),
        (2, (40, 40)),
        (3, (97, 70)),
        (13, (50, 300)),
    ):
        image = torch.randint(256, (*size, 3), dtype=torch.uint8)
        corners = torch.rand(count, 2, 2) * 0.45 + torch.tensor([[0.0], [0.5]])
        boxes = apart if count == 2 else (corners * torch.tensor(size[::-1])).view(count, 4)
        labels, scores = torch.randint(3, (count,)), torch.rand(count) * 0.9 + 0.1
        given = Instances(size, pred_boxes=Boxes(boxes), pred_classes=labels, scores=scores)
        wanted = eager(model, image, given_instances=given)
        inputs = {"image": image, "image_size": torch.tensor(size)}
        found = run(session, **inputs, boxes=boxes, labels=labels, scores=scores)
        assert_same_triplets(found, wanted["relations"])
        assert (len(found["triplets"]) > 0) == (count > 2 or (count == 2 and "paper" not in name))
        if "refined" in name and len(found["triplets"]):
            assert found["refined_labels"].tolist() == wanted["instances"].pred_classes.tolist()


UNCAPPED = {"MODEL.RPN.POST_NMS_TOPK_TEST": 1000}  # so that the number of proposals varies


@pytest.mark.parametrize("changes, count", [(UNCAPPED, 5), ({"TEST.DETECTIONS_PER_IMAGE": 1}, 1)])
def test_the_whole_model(changes, count, tmp_path):
    model, session = exported(tmp_path / "a.onnx", VARIANTS["fpn"], OURS, changes, whole=True)
    for size in ((70, 100), (150, 64)):
        image = torch.randint(256, (*size, 3), dtype=torch.uint8)
        found, wanted = run(session, image=image), eager(model, image)
        objects = wanted["instances"]
        assert found["labels"].tolist() == objects.pred_classes.tolist() and len(objects) == count
        torch.testing.assert_close(found["boxes"], objects.pred_boxes.tensor, atol=1e-2, rtol=0)
        torch.testing.assert_close(found["scores"], objects.scores, atol=1e-4, rtol=0)
        assert_same_triplets(found, wanted["relations"])


def test_a_whole_model_that_finds_nothing(tmp_path):
    strict = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.999}
    _, session = exported(tmp_path / "a.onnx", VARIANTS["fpn"], OURS, strict, whole=True)
    found = run(session, image=torch.zeros(50, 90, 3, dtype=torch.uint8))
    assert found["boxes"].shape == (0, 4) and found["triplets"].shape == (0, 3)


def test_what_cannot_be_exported_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.onnx"
    with pytest.raises(InputError, match="Motifs cannot be exported"):
        exported(path, GIVEN, {f"{HEAD}.NAME": "Motifs"})
    for settings in (GIVEN, VARIANTS["legacy_fpn"], VARIANTS["c4"]):
        with pytest.raises(InputError, match="--whole needs a model with a stock FPN detector"):
            exported(path, settings, whole=True)
    objects = PairTransformer._object_vectors
    monkeypatch.setattr(
        PairTransformer, "_object_vectors", lambda *x: objects(*x) * len(x[1].labels)
    )
    with pytest.raises(InputError, match="other scores than the model"):
        exported(path, BLIND)
    assert not path.exists()


def test_the_example_needs_only_onnxruntime_and_numpy(tmp_path):
    exported(tmp_path / "a.onnx", GIVEN, OURS)
    np.save(tmp_path / "a.npy", np.zeros((90, 120, 3), np.uint8))
    objects = [
        {"box": [0, 0, 50, 50], "label": "circle"},
        {"box": [9, 9, 99, 80], "label": "square"},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"objects": objects}))
    code = (
        "import sys, runpy; sys.modules.update(torch=None, sgg_d2=None, PIL=None, onnx=None); "
        f"runpy.run_path({str(ROOT / 'examples/run_onnx.py')!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", code, "a.onnx", "--image", "a.npy", "--detections", "a.json"]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert sorted((x.split()[1], x.split()[-1]) for x in lines) == [
        ("circle", "square"),
        ("square", "circle"),
    ]
