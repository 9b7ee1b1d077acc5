"""OpenPairTransformer: graphs with and without photos, attributes, phrases and calibration."""

import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from helpers import ROOT
from tiny_models import (
    ALL_ATTRIBUTES,
    HEAD,
    VIT,
    as_given,
    on_data,
    open_head,
    random_input,
    tiny_config,
    tiny_model,
)

from sgg_d2 import FeatureExtractor, InputError, SceneGraphPredictor, open_dataset, write_jsonl
from sgg_d2.cli import main
from sgg_d2.data import SceneGraphMapper, build_train_loader
from sgg_d2.engine.run import run_quietly
from sgg_d2.io.synthetic import VOCABULARY, write_shapes
from sgg_d2.modeling.boxes import truth_as_detections
from sgg_d2.modeling.pooler import color_histograms
from sgg_d2.modeling.relation.predictors.open_layers import Calibration, SplitLogits
from sgg_d2.modeling.relation.predictors.open_pair_transformer import OpenSampler, attribute_targets
from sgg_d2.modeling.relation.sampling import PairProposer
from sgg_d2.structures import Relations
from sgg_d2.utils.files import read_json

APPEARANCE = f"{HEAD}.PAIR_TRANSFORMER.APPEARANCE"
PHOTO = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
GIVEN = [[0, 0, 40, 40], [20, 10, 80, 60], [5, 30, 30, 60]], ["circle", "square", "circle"]


@pytest.fixture
def model(tiny_vit):
    model = tiny_model(open_head(tiny_vit))
    model.set_vocabulary(VOCABULARY)
    return model


@pytest.fixture(scope="module")
def trained(tiny_vit, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("open")
    faster = {"SOLVER.OPTIMIZER": "AdamW", "SOLVER.BASE_LR": 0.01, "SOLVER.MAX_ITER": 10}
    run_quietly(tiny_config(open_head(tiny_vit), on_data(shapes, folder), faster))
    return folder


def without_photo(x):
    return {key: value for key, value in x.items() if key != "image"}


def probs_by_pair(graph):
    return graph.predicate_probs[np.lexsort(graph.pairs.T)]


def test_what_a_dataset_does_not_label_is_neither_true_nor_false():
    boxes = Boxes(torch.tensor([[0.0, 0, 10, 10], [20, 0, 30, 10]]))
    truth = Instances((40, 40), gt_boxes=boxes, gt_classes=torch.tensor([0, 1]))
    truth.gt_attributes = torch.tensor([[2, 0], [-1, -1]])
    relations = Relations.from_triplets(torch.tensor([[0, 1, 0]]))
    relations.labelled_predicates = torch.tensor([True, False, True])
    sample = OpenSampler(3)(truth_as_detections(truth, 2), truth, relations, PairProposer())
    assert sample.targets.tolist() == [[1, -1, 0], [0, -1, 0]]
    assert attribute_targets([sample], 3).tolist() == [[1, 0, 1], [-1, -1, -1]]
    sampler = OpenSampler(3, complete_attributes=True)
    complete = sampler(truth_as_detections(truth, 2), truth, relations, PairProposer())
    assert attribute_targets([complete], 3).tolist() == [[1, 0, 1], [0, 0, 0]]

    blind = torch.zeros(2, 3, requires_grad=True)
    residual = torch.zeros(2, 3, requires_grad=True)
    SplitLogits(blind, residual, torch.tensor([True, False])).loss(sample.targets).backward()
    assert blind.grad.tolist() == [[-0.5, 0, 0.5], [0.5, 0, 0.5]]
    assert residual.grad.tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]


def test_the_mapper_says_which_predicates_a_dataset_has(tiny_vit):
    mapper = SceneGraphMapper(tiny_config(open_head(tiny_vit)), True, vocabulary=VOCABULARY)
    names = replace(VOCABULARY, predicates=[VOCABULARY.predicates[2]])
    result = mapper({"vocabulary": names, "width": 9, "height": 9})
    assert torch.nonzero(result["relations"].labelled_predicates).tolist() == [[2]]
    assert "image" not in result


@pytest.mark.parametrize("photos", [(True, True), (False, True), (False, False)])
def test_every_weight_has_a_gradient_whichever_images_have_photos(photos, model):
    inputs = [random_input(4), random_input(0)]
    with EventStorage():
        losses = model([x if has else without_photo(x) for x, has in zip(inputs, photos)])
    assert set(losses) == {"loss_pred_classifier", "loss_attribute", "loss_described"}
    sum(losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    learns = [p.grad.any() for name, p in model.named_parameters() if ".appearance." in name]
    assert all(learns) if photos[0] else not any(learns)


def test_no_photo_gives_the_scores_of_appearance_switched_off(trained):
    uncut = ["TEST.TRIPLETS_PER_IMAGE", 0]
    seeing = FeatureExtractor.from_pretrained(trained, uncut)
    blind = FeatureExtractor.from_pretrained(trained, [*uncut, APPEARANCE, False])
    assert blind.model.relation_backbone is None and "features" not in blind.fields
    x = as_given(random_input(2), "predcls")
    with torch.no_grad():
        with_photo, no_photo = seeing.model([x, without_photo(x)])
        (switched_off,) = blind.model([x])

    def scores(output):
        return output["relations"].scores, output["instances"].attribute_scores

    torch.testing.assert_close(scores(no_photo), scores(switched_off))
    assert not any(map(torch.allclose, scores(with_photo), scores(no_photo)))


def test_one_run_takes_sets_with_and_without_photos(tiny_vit, shapes, tmp_path, caplog):
    copy = shutil.copytree(shapes, tmp_path / "copy")
    cfg = tiny_config(open_head(tiny_vit), on_data(shapes, tmp_path), {"SOLVER.IMS_PER_BATCH": 32})
    cfg.DATALOADER.ASPECT_RATIO_GROUPING = False
    cfg.DATASETS.TRAIN += (str(copy / "train.jsonl"),)
    (copy / "train/0003.png").unlink()
    with pytest.raises(InputError, match=r"0003\.png is missing"):
        build_train_loader(cfg)

    shutil.rmtree(copy / "train")
    batch = next(iter(build_train_loader(cfg)))
    assert sum("image" in x for x in batch) == 16 and len(batch) == 32
    assert str(copy / "train/0000.png") in caplog.text


def test_a_file_may_name_photos_for_only_some_images(tiny_vit, shapes, tmp_path):
    graphs = open_dataset(shapes / "train.jsonl")[:2]
    write_jsonl(tmp_path / "train.jsonl", [graphs[0], replace(graphs[1], image_path=None)])
    cfg = tiny_config(open_head(tiny_vit), on_data(tmp_path, tmp_path))
    cfg.DATASETS.TEST = cfg.DATASETS.TRAIN
    run_quietly(cfg)
    assert len(open_dataset(tmp_path / "inference/train/predcls/predictions.jsonl")) == 2


def test_a_histogram_has_the_colour_of_the_middle_of_its_box():
    pixels = torch.zeros(2, 3, 40, 40)
    pixels[1, 0, 2:18, 22:38] = 1  # red, with a black rim inside the box
    pixels[1, 2, 20:] = 0.125  # half-way between the two darkest blues
    rois = torch.tensor([[1.0, 20, 0, 40, 20], [1, 0, 20, 40, 40]])
    red, blue = color_histograms(pixels, rois).view(2, 5, 5, 5) ** 2
    assert red[4, 0, 0] == pytest.approx(1) and red.sum() == pytest.approx(1)
    assert blue[0, 0, :2].tolist() == pytest.approx([0.5, 0.5])


def test_calibration_makes_scores_mean_what_they_say():
    torch.manual_seed(0)
    blind, residual = 3 * torch.randn(2, 20_000, 2)
    logits = SplitLogits(blind, residual, torch.ones(20_000, dtype=torch.bool))
    targets = torch.bernoulli((0.5 * blind + 0.25 * residual - 1).sigmoid())
    targets[:, 1] = -1
    calibration = Calibration()
    calibration.fit(logits, targets)
    assert calibration.coefficients[1].tolist() == pytest.approx([0.5, 0.25, -1], abs=0.05)
    for case in (logits, SplitLogits(blind, 0 * residual, ~logits.has_image)):
        near_80 = (calibration(case).sigmoid()[:, 0] - 0.8).abs() < 0.05
        assert targets[near_80, 0].mean() == pytest.approx(0.8, abs=0.04)

    # A model that is fine-tuned without any attributes keeps the calibration of those that it has.
    fitted = calibration.coefficients.tolist()
    calibration.fit(logits, torch.full_like(targets, -1))
    assert calibration.coefficients.tolist() == fitted


def test_a_phrase_scores_the_same_among_any_others(trained):
    def predictor(**options):
        return SceneGraphPredictor.from_pretrained(trained, top_k=0, threshold=0, **options)

    known = VOCABULARY.predicates[1]
    own = predictor(predicates=["juggling", known.upper(), "far from"])
    graph = own(PHOTO, *GIVEN)
    assert graph.names.predicates == ("juggling", known.upper(), "far from")
    probs = probs_by_pair(graph)
    np.testing.assert_allclose(probs[:, 1], probs_by_pair(predictor()(PHOTO, *GIVEN))[:, 1], 1e-4)
    assert not np.allclose(probs[:, 0], probs[:, 2])
    assert own.fingerprint() != predictor(predicates=["juggling"]).fingerprint()


@pytest.mark.parametrize(
    "phrases, message",
    [
        ("on", "a list of phrases"),
        ([], "a list of"),
        (["on", " "], "empty"),
        (["a"] * 2, "2 times"),
    ],
)
def test_bad_phrases(phrases, message, trained):
    with pytest.raises(InputError, match=message):
        SceneGraphPredictor.from_pretrained(trained, predicates=phrases)


def test_other_models_refuse_phrases():
    with pytest.raises(InputError, match="only the predicates that it was trained on"):
        SceneGraphPredictor.from_pretrained(
            ROOT / "tests/stored/bundle_v1", predicates=["juggling"]
        )


def test_without_its_vit_it_stops_unless_asked_to_read_no_pixels(trained, shapes, tmp_path, capsys):
    data = str(shapes / "test.jsonl")
    command = ["predict", data, "--detections", data, "--model", str(trained), "--threshold", "0"]
    command += ["--pictures", "none", "--predicates", "above,far from", "inside"]
    gone = ["--set", f"{VIT}.NAME", str(tmp_path)]
    assert main([*command, *gone, "--out", str(tmp_path / "a")]) == 1
    assert f"{VIT}.NAME" in capsys.readouterr().err
    assert main([*command, "--set", APPEARANCE, "False", "--out", str(tmp_path / "b")]) == 0
    predicates = open_dataset(tmp_path / "b/predictions.jsonl").vocabulary.predicates
    assert predicates == ("above", "far from", "inside")

    # A score must not come from another model than the one that was asked for.
    test = ["train", "--config-file", str(trained / "config.yaml"), "--eval-only", *gone[1:]]
    assert main(test) == 1 and "cannot load" in capsys.readouterr().err


def test_onnx_gives_the_triplets_and_the_attributes(trained, tmp_path):
    assert main(["export", str(trained), "--no-whole", "--out", str(tmp_path / "a.onnx")]) == 0
    graph = FeatureExtractor.from_pretrained(trained)(PHOTO, *GIVEN)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    inputs = {"image": PHOTO, "boxes": np.float32(GIVEN[0]), "labels": graph.labels}
    inputs["scores"] = np.ones(3, np.float32)
    scores, attribute_scores = session.run(["triplet_scores", "attribute_scores"], inputs)
    np.testing.assert_allclose(scores, graph.triplet_scores, atol=1e-4)
    np.testing.assert_allclose(attribute_scores.ravel(), graph.attribute_scores, atol=1e-4)
    nothing = {key: x if key == "image" else x[:0] for key, x in inputs.items()}
    assert [len(x) for x in session.run(None, nothing)] == [0] * 4


def test_it_gives_the_attributes_of_a_detectors_boxes(shapes, tmp_path):
    own = {f"{HEAD}.NAME": "OpenPairTransformer", "TEST.RELATION_MODES": ("sgdet",)}
    run_quietly(tiny_config(own, ALL_ATTRIBUTES, on_data(shapes, tmp_path)))
    extractor = FeatureExtractor.from_pretrained(tmp_path)
    assert extractor.model.roi_heads.attribute_head is None and len(extractor(PHOTO).attributes)


def test_settings_that_cannot_work(tiny_vit):
    with pytest.raises(InputError, match=r"needs a PAIR_TRANSFORMER\.TEXT_ENCODER"):
        tiny_model(open_head(tiny_vit), {f"{HEAD}.PAIR_TRANSFORMER.TEXT_ENCODER": ""})
    with pytest.raises(InputError, match="no USE_BIAS"):
        tiny_model(open_head(tiny_vit), {f"{HEAD}.USE_BIAS": True})


def test_it_learns_colours_from_the_photos(tiny_vit, tmp_path):
    write_shapes(tmp_path / "train.jsonl", 64, seed=1)
    write_shapes(tmp_path / "test.jsonl", 16, seed=2)
    solver = {"SOLVER.OPTIMIZER": "AdamW", "SOLVER.BASE_LR": 0.01, "SOLVER.MAX_ITER": 150}
    test = {"TEST.PROTOCOL": "ap", "TEST.RELATION_MODES": ("predcls",), "SOLVER.IMS_PER_BATCH": 4}
    run_quietly(tiny_config(open_head(tiny_vit), on_data(tmp_path, tmp_path / "run"), solver, test))
    metrics = read_json(tmp_path / "run/inference/test/predcls/metrics.json")["metrics"]
    assert metrics["attributes/mAP"] > 0.9  # guessing gives about 1/3
