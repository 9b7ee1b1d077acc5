"""sgg-d2 predict, SceneGraphPredictor, sgg-d2 export and the model zoo."""

import filecmp
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import ROOT, assert_same_graph, real_data, save_example_files, write_lines
from PIL import Image
from processes import start
from tiny_models import BLIND, HEAD, on_data, tiny_config

from sgg_d2 import (
    FeatureExtractor,
    InputError,
    SceneGraphPredictor,
    model_zoo,
    open_dataset,
    to_pandas,
)
from sgg_d2.checkpoint.load import load_model, saved_config
from sgg_d2.cli import main
from sgg_d2.cli.predict_outputs import picture_name
from sgg_d2.engine.run import run_quietly
from sgg_d2.saved.bundle import download_bundle
from sgg_d2.saved.model import SHIPPED_FOLDER, read_model
from sgg_d2.structures import to_scene_graph
from sgg_d2.utils.files import read_json
from sgg_d2.utils.images import stored_boxes, stored_pixels
from sgg_d2.viewer import draw as drawing
from sgg_d2.viewer.text import with_scores

EVERYTHING = "--threshold", 0, "--box-threshold", 0
RIDER = [[200, 40, 330, 300], [120, 150, 480, 440]], ["person", "horse"]
PATCH = 80, 60, 240, 180
# Colours as photos have them. The default model does not know a screen's pure red or yellow.
PAINTS = {"red": (170, 30, 35), "green": (0, 128, 0), "yellow": (220, 190, 50)}
PORTRAIT = ROOT / "examples/grace_hopper.jpg"
FIELD = np.zeros((480, 640, 3), np.uint8)


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    """A run with its own detector and attributes."""
    folder = tmp_path_factory.mktemp("trained")
    own = {f"{HEAD}.NAME": "PairTransformer", "TEST.RELATION_MODES": ("sgdet",)}
    run_quietly(tiny_config(own, on_data(shapes, folder)))
    return folder


@pytest.fixture(scope="module")
def default():
    return SceneGraphPredictor.from_pretrained("default")


def test_the_walk_throughs_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_example_files("run-on-photos.md", tmp_path)
    runpy.run_path("graph.py")
    assert "- person wearing hat" in capsys.readouterr().out and (tmp_path / "graph.png").exists()


def test_the_walk_through_counts_the_wearers_of_helmets(tmp_path, monkeypatch, capsys):
    def site(name, *triplets):
        objects = [{"box": [0, 0, 9, 9], "label": x} for x in ("person", "person", "helmet", "hat")]
        rows = [dict(zip(("subject", "predicate", "object"), x), score=0.5) for x in triplets]
        return {"id": name, "objects": objects, "triplets": rows}

    monkeypatch.chdir(tmp_path)
    (out := tmp_path / "output/photos").mkdir(parents=True)
    both = site("both", (0, "wearing", 2), (1, "wearing", 2))
    one = site("one", (0, "wearing", 2), (1, "holding", 2), (1, "wearing", 3))
    write_lines(out / "predictions.jsonl", both, one, site("none"))
    save_example_files("run-on-photos.md", tmp_path)
    runpy.run_path("helmets.py")
    assert capsys.readouterr().out.split()[1:6] == ["both", "2", "one", "1", "Name:"]


def test_the_default_model_on_a_real_photo(tmp_path, monkeypatch, capsys):
    truth = open_dataset(real_data("vcoco-photos/val.json"))
    riding = ("person", "skateboard instr", "skateboard")
    rider = next(x for x in truth if len(x.boxes) == 2 and riding in [t[:3] for t in x.triplets()])
    monkeypatch.chdir(tmp_path)
    assert run("predict", rider.image_path) == 0
    (file,) = tmp_path.glob("output/predict/*/predictions.jsonl")
    (graph,) = open_dataset(file)
    assert ("person", "riding", "skateboard") in [x[:3] for x in graph.triplets()]
    assert (graph.image_path, graph.width) == (rider.image_path, rider.width)
    assert " riding skateboard" in capsys.readouterr().out
    assert list(file.parent.glob("pictures/*.png"))


def test_the_default_model_is_small_and_keeps_the_released_predicates(default):
    assert sum(x.stat().st_size for x in SHIPPED_FOLDER.joinpath("default").iterdir()) < 15e6
    assert len(default.vocabulary.predicates) == 29


def test_classes_replace_or_add_to_the_default_models(default):
    def found(*classes):
        graph = SceneGraphPredictor.from_pretrained(classes=classes, box_threshold=0.2)(PORTRAIT)
        return {graph.names.objects[label] for label in graph.labels}

    assert "necktie" not in default.vocabulary.objects
    assert found("necktie", "Person") == {"necktie", "person"}
    assert found("+eyeglasses frame") >= {"hat", "person", "flag"}


def test_given_boxes_after_a_detection_of_other_classes(tiny_default):
    predictor = SceneGraphPredictor.from_pretrained(tiny_default, classes=["ladder"])
    assert predictor(FIELD).names.objects == ("ladder",)
    assert predictor(FIELD, *RIDER).class_names() == RIDER[1]


def test_extract_finds_the_classes_that_are_set(tiny_default, shapes, tmp_path):
    settings = "MODEL.DETECTOR.CLASSES", ["ladder"], "MODEL.DETECTOR.SCORE_THRESH_TEST", 0.0
    flags = "--set", *settings[:2], "--set", *settings[2:], "--out", tmp_path
    assert run("extract", shapes / "test/0000.png", "--model", tiny_default, *flags) == 0
    extractor = FeatureExtractor.from_pretrained(tiny_default, settings)
    for graph in (open_dataset(tmp_path)[0], extractor(FIELD)):
        assert set(graph.class_names()) == {"ladder"}


def test_detect_finds_classes_with_the_default_model(tmp_path):
    out = "--threshold", 0.2, "--out", tmp_path / "a.jsonl"
    assert run("detect", PORTRAIT, "--classes", "necktie,giraffe", *out) == 0
    (graph,) = open_dataset(tmp_path / "a.jsonl")
    assert graph.vocabulary.objects == ("necktie", "giraffe") and set(graph.labels) == {0}
    x1, y1, x2, y2 = graph.boxes[graph.scores.argmax()]
    assert x1 < 255 < x2 < x1 + 150 and 350 < y1 < 470 < y2


def test_the_default_model_relates_the_boxes_of_detr(tmp_path):
    real_data("vcoco-photos/val.json")  # only where that is do the tests download DETR
    options = "--detector", "facebook/detr-resnet-50", "--pictures", "none", "--out", tmp_path
    assert run("predict", PORTRAIT, *options) == 0
    (graph,) = open_dataset(tmp_path)
    assert {graph.names.objects[label] for label in graph.labels} == {"person", "tie"}
    assert graph.triplets()[0][:3] == ("person", "wearing", "tie")


def test_a_new_phrase_reaches_the_default_threshold():
    graph = SceneGraphPredictor.from_pretrained(predicates=["mounted upon"])(FIELD, *RIDER)
    assert ("person", "mounted upon", "horse") in [x[:3] for x in graph.triplets()]


def test_every_rider_is_returned_and_a_varied_few_are_printed(default):
    boxes = [np.array(box) / 5 + [100 * n, 0] * 2 for n in range(6) for box in RIDER[0]]
    graph = default(FIELD, boxes, RIDER[1] * 6, threshold=0, top_k=0)
    table = to_pandas(graph).query("predicate == 'riding' and object_id == subject_id + 1")
    assert len(table) == 6 and table.subject_x1.tolist() == [boxes[i][0] for i in table.subject_id]
    assert table.score.min() > table.score.max() / 3
    assert f"and {len(graph.predicates) - 12} more triplets" in with_scores(graph)


def test_a_phrase_that_training_merged_scores_as_its_predicate(default):
    own = SceneGraphPredictor.from_pretrained("default", predicates=["riding on", "beside"])
    found, wanted = (model(FIELD, *RIDER).triplets()[0] for model in (own, default))
    assert (found.predicate, found.score) == ("riding on", pytest.approx(wanted.score))


def test_the_default_model_ships_with_the_settings_of_its_config():
    shipped = saved_config(read_model("default"))
    config = model_zoo.get_config("Default/open_pair_transformer.yaml")
    assert shipped.PREDICT.dump() == config.PREDICT.dump()
    assert shipped.SOLVER.BASE_LR == config.SOLVER.BASE_LR


@pytest.mark.parametrize("color", PAINTS)
def test_the_default_model_ranks_the_colour_that_it_sees_first(color):
    unfiltered = SceneGraphPredictor.from_pretrained(
        "default", ["PREDICT.ATTRIBUTE_THRESHOLD", 0.0]
    )
    graph = unfiltered(patch_of(color), [PATCH], ["shirt"])
    assert graph.names.attributes[graph.attributes[0, 1]] == color


def test_the_default_model_prints_its_sure_attributes(default):
    graph = default(patch_of("red"), [PATCH], ["car"])
    assert len(graph.attributes) == 1 and "  car is red" in with_scores(graph)


def patch_of(color):
    photo = Image.new("RGB", (320, 240), "gray")
    photo.paste(PAINTS[color], PATCH)
    return photo


def test_the_default_model_on_boxes(default):
    graph = default(FIELD, *RIDER)
    assert graph.triplets()[0][:3] == ("person", "riding", "horse")
    assert {x.subject for x in graph.triplets() if x.score > 0.3} == {"person"}
    assert graph.boxes.tolist() == RIDER[0] and default.fingerprint()["detector"] is None
    lenient = SceneGraphPredictor.from_pretrained("default", threshold=0.1)
    best = lenient(FIELD, RIDER[0], ["cowboy", "pony"]).triplets()[0]
    assert (best.subject, best.object) == ("cowboy", "pony")
    assert not len(default(FIELD, *RIDER, [0.99, 0.1]).predicates)
    assert not len(default(FIELD, [], []).boxes)


@pytest.mark.parametrize(
    "given, message",
    [
        ((RIDER[0],), "go together"),
        ((RIDER[0], "ab"), "as many labels"),
        ((RIDER[0], [0, 1]), "is not text"),
        (([[0.1, 0.2, 0.5, 1]], ["person"]), "fractions"),
        ((*RIDER, [90, 80]), "scores are from 0 to 1"),
        (([[9, 9, 5, 5]], ["person"]), "ends before it starts"),
    ],
)
def test_bad_boxes(default, given, message):
    with pytest.raises(InputError, match=message):
        default(FIELD, *given)


def test_given_boxes_come_back_unchanged_and_in_order(default):
    person, horse = RIDER[0]
    boxes = [[600, 400, 700.5, 500], horse, [201, 41, 330, 300], person]
    labels, scores = ["kite", "horse", "person", "person"], [0.01, 0.9, 0.8, 0.95]
    graph = default(FIELD, boxes, labels, scores, features=True)
    assert graph.boxes.tolist() == boxes and graph.scores.tolist() == scores
    assert [graph.names.objects[i] for i in graph.labels] == labels
    # The low-scoring box and the duplicate take part in no triplet.
    assert set(graph.pairs.flat) == {1, 3} and len(graph.features) == 4
    alone = default(FIELD, *RIDER, [0.95, 0.9], features=True)
    assert [x[:3] for x in graph.triplets()] == [x[:3] for x in alone.triplets()]
    np.testing.assert_allclose(graph.features[[3, 1]], alone.features, atol=1e-4)


def test_every_rider_is_returned_with_the_models_score(default):
    shifts = np.arange(6)[:, None, None] * [600, 0, 600, 0]
    boxes = (np.array(RIDER[0]) + shifts).reshape(-1, 4)
    image, labels = np.zeros((480, 3600, 3), np.uint8), RIDER[1] * 6
    everything = default(image, boxes, labels, threshold=0, top_k=0).triplets()
    riding = [
        x
        for x in everything
        if x.object_index == x.subject_index + 1 and x[1:3] == ("riding", "horse")
    ]
    assert len(riding) == 6
    threshold = min(x.score for x in riding) - 1e-4
    returned = default(image, boxes, labels, threshold=threshold, top_k=100).triplets()
    assert set(riding) <= set(returned)
    assert default(image, boxes, labels, threshold=0, top_k=2).triplets() == everything[:2]


def test_boxes_of_supervision_and_of_detectron2(default):
    wanted = default(FIELD, *RIDER, [0.9, 0.8]).triplets()
    boxes, ids, scores = np.array(RIDER[0]), np.array([2, 0]), np.array([0.9, 0.8])
    names = ["horse", "cat", "person"]
    fields = {"pred_classes": torch.tensor(ids), "scores": torch.tensor(scores)}
    instances = Instances((480, 640), pred_boxes=Boxes(torch.tensor(boxes)), **fields)
    unnamed = SimpleNamespace(xyxy=boxes, class_id=ids, confidence=scores, data={})
    named = SimpleNamespace(**vars(unnamed) | {"data": {"class_name": np.array(RIDER[1])}})
    for given in ((instances, names), (unnamed, names), (named,)):
        assert wanted and default(FIELD, *given).triplets() == wanted
    for wrong in (instances, SimpleNamespace(**vars(unnamed) | {"class_id": np.array([-1, 0])})):
        with pytest.raises(InputError, match="class ids"):
            default(FIELD, wrong, names[:2])
    empty = SimpleNamespace(xyxy=boxes[:0], class_id=ids[:0], confidence=scores[:0], data={})
    assert not len(default(FIELD, empty).boxes)


def test_the_loaded_default_model_goes_from_pixels_to_relations():
    real_data("vcoco-photos/val.json")  # only where that is do the tests download the detector
    image = torch.tensor(np.array(Image.open(ROOT / "examples/coffee.jpg"))).permute(2, 0, 1)
    with torch.no_grad():
        (output,) = load_model(read_model("default"))([{"image": image, "height": 40, "width": 60}])
    graph = to_scene_graph(output)
    assert "cup" in {x.subject for x in graph.triplets()} and graph.boxes.max() <= 60


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_boxes_on_a_turned_photo_are_related_upright(default, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored_pixels(FIELD, orientation)).save(tmp_path / "a.jpg", exif=exif)
    boxes = stored_boxes(np.array(RIDER[0], float), (640, 480), orientation)
    objects = [{"box": box, "label": name} for box, name in zip(boxes.tolist(), RIDER[1])]
    write_lines(tmp_path / "boxes.jsonl", {"id": "a", "objects": objects})
    command = "--detections", tmp_path / "boxes.jsonl", "--out", tmp_path, "--pictures", "none"
    assert run("predict", tmp_path / "a.jpg", *command) == 0
    saved = open_dataset(tmp_path / "predictions.jsonl")[0]
    for graph in (saved, default(Image.open(tmp_path / "a.jpg"), boxes, RIDER[1])):
        assert graph.triplets() == default(FIELD, *RIDER).triplets()
        assert graph.boxes.tolist() == boxes.tolist()


def test_paths_arrays_and_pil_images_singly_or_in_a_list(trained, shapes):
    predictor = SceneGraphPredictor.from_pretrained(trained, threshold=0, box_threshold=0, top_k=3)
    path = shapes / "test/0000.png"
    first = predictor(path)
    assert (
        0 < len(first.predicates) <= 3 and len(first.attributes) and first.image_path == str(path)
    )
    for graph in predictor([str(path), Image.open(path), np.array(Image.open(path))]):
        assert_same_graph(graph, first, ("image_loader", "image_path", "image_id"))
        assert np.array_equal(graph.read_image(), first.read_image())
    assert predictor([]) == []


def test_folders_globs_and_default_folders(trained, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = "predict", shapes / "test/000[01].*", "--model", trained, "--pictures", "svg"
    assert run(*command, *EVERYTHING) == 0
    first = capsys.readouterr().out
    assert run(*command, *EVERYTHING) == 0  # nothing is left to do, and it says the same
    assert capsys.readouterr().out.splitlines()[:-2] == first.splitlines()[:-2]
    assert run(*command, "--threshold", 1) == 0
    assert "No relation to show" in capsys.readouterr().out
    pictures = sorted(
        str(x.relative_to("output/predict"))
        for x in tmp_path.relative_to(tmp_path).glob("output/predict/*/*/*")
    )
    assert pictures == [f"000_01{x}/pictures/000{n}.svg" for x in ("-2", "") for n in (0, 1)]
    assert run(*command, "--out", "output/predict/000_01") == 1
    assert "differs in its" in capsys.readouterr().err
    assert run("predict", "*.jpg") == 1 and "no image matches" in capsys.readouterr().err


def test_an_interrupted_job_goes_on(trained, shapes, tmp_path, monkeypatch, capsys):
    photos = shutil.copytree(shapes / "test", tmp_path / "photos")
    (photos / "0001.png").write_text("damaged")
    command = "predict", photos, "--model", trained, *EVERYTHING, "--quiet", "--out"
    assert run(*command, tmp_path / "whole") == 1 and "1 of 4" in capsys.readouterr().err
    draw = drawing.render

    def interrupted(graph, *arguments, **options):
        if graph.image_id == "0002":
            raise KeyboardInterrupt
        return draw(graph, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(drawing, "render", interrupted)
        assert run(*command, tmp_path / "parts") == 130
    assert run(*command, tmp_path / "parts") == 1 and "2 done before" in capsys.readouterr().out
    whole, parts = (
        {x.name: x.read_bytes() for x in (tmp_path / name).rglob("*.*")}
        for name in ("whole", "parts")
    )
    assert whole == parts and len(whole) == 4


def test_no_photo_is_drawn_over_and_no_drawing_is_taken_for_one(
    trained, shapes, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pictures").mkdir()
    photo = shutil.copy(shapes / "test/0000.png", tmp_path / "pictures")
    assert run("predict", "pictures", "--model", trained, "--out", ".", "--overwrite") == 1
    assert run("predict", shapes / "test/0000.png", "--model", trained, "--out", ".") == 1
    assert filecmp.cmp(photo, shapes / "test/0000.png", shallow=False)
    for _ in range(2):
        assert run("predict", ".", "--model", trained) == 0
    assert "1 image (1 done before)" in capsys.readouterr().out


def test_an_id_cannot_lead_a_picture_out_of_its_folder():
    names = [picture_name(x, "png") for x in ("../a", ".._a", "a/b", "a_b", "é" * 300)]
    assert len(set(names)) == 5 and names[3] == "a_b.png"
    assert all("/" not in x and x[0] != "." and len(x.encode()) < 230 for x in names)


def test_another_detector_and_unmapped_classes(tiny_detr, shapes, tmp_path, capsys):
    run_quietly(tiny_config(BLIND, on_data(shapes, tmp_path)))
    photo, command = shapes / "test/0000.png", ("--model", tmp_path, *EVERYTHING, "--out")
    assert run("predict", photo, "--detector", tiny_detr, *command, tmp_path / "a") == 0
    graph = open_dataset(tmp_path / "a/predictions.jsonl")[0]
    assert {graph.names.objects[x] for x in graph.labels} == {"square"}
    objects = [{"box": [0, 0, 9, 9], "label": "Circle"}, {"box": [20, 0, 40, 9], "label": "box"}]
    boxes = "--detections", write_lines(tmp_path / "b.jsonl", {"id": "0000", "objects": objects})
    assert run("predict", photo, *boxes, *command, tmp_path / "b") == 0
    assert "lacks: 'box' (1)" in capsys.readouterr().err
    (aliases := tmp_path / "aliases.txt").write_text("square, box\n")
    assert run("predict", photo, *boxes, "--aliases", aliases, *command, tmp_path / "c") == 0
    assert sorted(open_dataset(tmp_path / "c")[0].pairs.tolist()) == [[0, 1], [1, 0]]


def test_only_the_configured_detector_has_its_own_threshold(tiny_detr, tiny_default, tmp_path):
    def boxes(*overrides, **options):
        own = ["PREDICT.DETECTOR", str(tiny_detr), "PREDICT.BOX_THRESHOLD", 0.01, *overrides]
        return len(SceneGraphPredictor.from_pretrained(tiny_default, own, **options)(FIELD).boxes)

    strict = "PREDICT.DETECTOR_THRESHOLD", 0.99
    another = str(shutil.copytree(tiny_detr, tmp_path / "another"))
    assert boxes() > boxes(*strict) == boxes(*strict, detector=str(tiny_detr)) == 0
    assert boxes(*strict, box_threshold=0.01) == boxes(*strict, detector=another) == boxes()


def test_a_bundle_outlives_its_run_and_its_data(shapes, tmp_path):
    data, folder = shutil.copytree(shapes, tmp_path / "data"), tmp_path / "run"
    run_quietly(tiny_config({f"{HEAD}.USE_BIAS": True}, on_data(data, folder)))
    command = "predict", shapes / "test", *EVERYTHING, "--top-k", 0, "--pictures", "none"
    command += "--set", "TEST.LOGIT_ADJUSTMENT", 0.5, "--model"
    assert run(*command, folder, "--out", tmp_path / "before") == 0
    assert run("export", folder, "--out", tmp_path / "bundle") == 0
    assert run("export", folder, "--out", tmp_path / "bundle") == 1
    for gone in (data, folder):
        shutil.rmtree(gone)
    assert start(*command, tmp_path / "bundle", "--out", tmp_path / "after").wait().status == 0
    before, after = (open_dataset(tmp_path / x / "predictions.jsonl") for x in ("before", "after"))
    for a, b in zip(before, after, strict=True):
        assert len(a.predicates)
        assert_same_graph(a, b)
    texts = [(tmp_path / "bundle" / x).read_text() for x in ("README.md", "config.yaml")]
    assert "test, sgdet, sg-benchmark-vg: motifs/R@20" in texts[0] and str(tmp_path) not in "".join(
        texts
    )


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("model.safetensors", lambda x: x[:-100], "model.safetensors: cannot read the weights"),
        ("model.safetensors", None, "no such file of weights"),
        ("config.yaml", lambda x: x + b"\n: [", "config.yaml: line"),
        ("config.yaml", None, "config.yaml: No such file"),
        ("vocabulary.json", lambda x: x[:50], "vocabulary.json: invalid JSON"),
        ("vocabulary.json", lambda x: x.replace(b'"version": 1', b'"version": 2'), "upgrade"),
        ("vocabulary.json", lambda x: x.replace(b'"riding",', b""), r"shape \(28\)"),
    ],
)
def test_a_damaged_or_newer_bundle(file, change, message, tmp_path):
    folder = shutil.copytree(SHIPPED_FOLDER.joinpath("default"), tmp_path / "bundle")
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if change:
        (folder / file).write_bytes(change(content))
    with pytest.raises(InputError, match=message):
        SceneGraphPredictor.from_pretrained(folder)


def test_a_bundle_by_its_repo_id(default, monkeypatch):
    def download(repo_id, name, revision=None):
        if repo_id != "lab/relations":
            raise ConnectionError
        asked.append(name)
        return str(SHIPPED_FOLDER.joinpath("default") / name)

    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    graph = SceneGraphPredictor.from_pretrained("lab/relations")(FIELD, *RIDER)
    assert graph.triplets() == default(FIELD, *RIDER).triplets()
    assert sorted(set(asked)) == ["config.yaml", "model.safetensors", "vocabulary.json"]
    with pytest.raises(InputError, match=r"lab/other: .*huggingface\.co.*or give a folder"):
        SceneGraphPredictor.from_pretrained("lab/other")


def test_a_bundles_own_detector_is_downloaded_with_it(tmp_path, monkeypatch):
    def download(repo_id, name, revision=None):
        asked.append(name)
        return str(tmp_path / name)

    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    shutil.copy(SHIPPED_FOLDER / "default/vocabulary.json", tmp_path)
    (tmp_path / "config.yaml").write_text("PREDICT: {DETECTOR: own}")
    download_bundle("lab/relations")
    assert asked[-3:] == [f"detector/{name}" for name in asked[-6:-3]]


def test_without_a_network_the_message_names_the_download(shapes, tmp_path, monkeypatch):
    for key in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(key, str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "sgg_d2", "predict", shapes / "test/0000.png"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    (error,) = result.stderr.splitlines()
    assert result.returncode == 1 and "google/owlvit-base-patch32" in error and "folder" in error
    assert not list(tmp_path.rglob("predictions.jsonl"))


def test_the_zoo(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    assert model_zoo.get_config("VG150/reldn_R50_FPN.yaml").MODEL.ROI_HEADS.NUM_CLASSES == 150
    with torch.device("meta"):
        assert model_zoo.get("VG150/imp_R50_FPN.yaml", device="meta").roi_heads.num_classes == 150
    assert (
        "riding"
        in model_zoo.get("Default/open_pair_transformer.yaml", trained=True).vocabulary.predicates
    )
    for arguments in (["nope.yaml"], ["VG150/imp_R50_FPN.yaml", True]):
        with pytest.raises(RuntimeError, match=r"MODEL_ZOO\.md"):
            model_zoo.get_config(*arguments)
    with pytest.raises(InputError, match="vrd_train is missing"):
        model_zoo.get("VRD/freq.yaml")
    listed = (ROOT / "MODEL_ZOO.md").read_text()
    for path in ROOT.glob("configs/*/[!B]*.yaml"):
        assert f"`{path.parent.name}/{path.stem}`" in listed


def test_a_names_capitals_do_not_change_its_scores(default):
    wanted = default(FIELD, RIDER[0], ["person", "horse"]).triplets()[0].score
    own = SceneGraphPredictor.from_pretrained("default", predicates=["Riding", "Next_To"])
    found = own(FIELD, RIDER[0], ["Man", "Horse"]).triplets()[0]
    assert (found.subject, found.predicate, found.score) == ("Man", "Riding", pytest.approx(wanted))


def test_the_images_of_a_list_have_distinct_ids(trained, shapes):
    paths = [str(shapes / name) for name in ("test/0000.png", "train/0000.png", "test/0001.png")]
    pixels = np.array(Image.open(paths[0]))
    graphs = SceneGraphPredictor.from_pretrained(trained)([*paths, pixels, pixels])
    assert [graph.image_id for graph in graphs] == [*paths[:2], "0001", "3", "4"]


def test_extract_on_given_boxes_with_a_model_like_the_default(tiny_default, shapes, tmp_path):
    truth = shapes / "test.jsonl"
    image = open_dataset(truth)[0]
    flags = "--model", tiny_default, "--boxes", truth, "--out", tmp_path
    assert run("extract", image.image_path, *flags) == 0
    found = open_dataset(tmp_path)[0]
    assert found.class_names() == image.class_names() and len(found.features) == len(image.boxes)


@pytest.mark.parametrize("target", ["tasks.label-studio.json", "set.yaml"])
def test_an_unreadable_image_does_not_stop_a_conversion(target, trained, shapes, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(shapes / "test/0000.png", photos)
    (photos / "broken.jpg").write_text("not an image")
    assert run("predict", photos, "--model", trained, "--out", tmp_path / "out") == 1
    assert run("convert", tmp_path / "out", tmp_path / target) == 0
    is_tasks = target.endswith(".json")
    assert len((read_json if is_tasks else open_dataset)(tmp_path / target)) == 1


def test_the_drawings_of_another_job_are_no_input(trained, shapes, tmp_path):
    shutil.copy(shapes / "test/0000.png", tmp_path)
    for out in ("first", "second"):
        assert run("predict", tmp_path, "--model", trained, "--out", tmp_path / out) == 0
    assert len(open_dataset(tmp_path / "second")) == 1
