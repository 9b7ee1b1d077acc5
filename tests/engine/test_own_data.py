"""sgg-d2 train --train FILE, from a file of labels to a model that runs on new images."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import sample_datasets as samples
import torch
from helpers import write_lines
from PIL import Image
from processes import contents

from sgg_d2 import SceneGraph, SceneGraphPredictor, Vocabulary, evaluate, open_dataset, write_jsonl
from sgg_d2.cli import main
from sgg_d2.data.split import hold_out
from sgg_d2.engine.summary import best_result, score
from sgg_d2.graph.dataset import InMemoryDataset
from sgg_d2.io.synthetic import write_shapes
from sgg_d2.saved import read_model
from sgg_d2.utils.files import read_json


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def train(tiny_owl, tmp_path):
    """A function that trains for a few steps into tmp_path/run, on a tiny backbone."""

    def command(labels, *flags, steps=2, settings=()):
        quick = "SOLVER.MAX_ITER", steps, "SOLVER.IMS_PER_BATCH", 2, "VALIDATION.PERIOD", 2
        out = "--out", tmp_path / "run"
        return run("train", "--train", labels, *out, *flags, *quick, *tiny_owl, *settings)

    return command


def without_relations(graph, **changes):
    empty = {key: getattr(graph, key)[:0] for key in ("pairs", "triplet_pairs", "predicates")}
    return replace(graph, **empty, **changes)


def only_triplets(graph):
    rows, pairs = np.unique(graph.pairs, return_inverse=True)
    kept = {"boxes": graph.boxes[rows], "labels": graph.labels[rows], "pairs": pairs.reshape(-1, 2)}
    return replace(graph, attributes=graph.attributes[:0], **kept)


def test_a_csv_of_triplets(train, shapes, tmp_path, capsys):
    graphs = [only_triplets(x) for x in open_dataset(shapes / "train.jsonl") if len(x.pairs)][:10]
    write_jsonl(tmp_path / "a.jsonl", graphs)
    assert run("convert", tmp_path / "a.jsonl", tmp_path / "a.csv") == 0
    assert train(tmp_path / "a.csv") == 0
    printed, out = capsys.readouterr().out, tmp_path / "run"
    assert "Relations on 2 validation images" in printed and "WARNING: too small" in printed
    assert "NOT USABLE" in printed and "configs/Base-Detector-R18-FPN.yaml" in printed
    # Its other objects are not background.
    assert {len(x.verified_labels) for x in open_dataset(out / "prepared/train.jsonl")} == {0}

    # The summary counts what `predict` returns for those images.
    truth = open_dataset(out / "prepared/val.jsonl")
    predictor = SceneGraphPredictor.from_pretrained(out)
    given = [(x.image_path, x.boxes, [x.names.objects[i] for i in x.labels]) for x in truth]
    summary = read_json(out / "summary.json")
    for table, count in (("relations", 3), ("from_photos", 1)):
        returned = sum(len(predictor(*x[:count]).predicates) for x in given)
        assert summary[table]["rows"][-1][2] == returned
    # With no attributes of its own, it keeps those of the default model.
    assert predictor.vocabulary.attributes == read_model("default").vocabulary.attributes

    before = read_model(out).tensors
    assert train(tmp_path / "a.csv", "--resume") == 0
    assert "Relations on 2 validation images" in capsys.readouterr().out
    torch.testing.assert_close(read_model(out).tensors, before)


def test_meaningless_names_learn_the_shapes(tmp_path):
    """The real backbone, from labels to a moved run and a bundle."""
    for name, count, seed in (("train", 20, 1), ("new", 3, 2)):
        write_shapes(tmp_path / f"data/{name}.jsonl", count, seed=seed)
        graphs = open_dataset(tmp_path / f"data/{name}.jsonl")
        names = replace(graphs.vocabulary, objects=["part 7", "part 8", "part 9"])
        write_jsonl(tmp_path / f"{name}.jsonl", [replace(x, vocabulary=names) for x in graphs])
    out = tmp_path / "run"
    quick = "SOLVER.MAX_ITER", 80, "SOLVER.IMS_PER_BATCH", 4, "VALIDATION.PERIOD", 80
    assert run("train", "--train", tmp_path / "train.jsonl", "--out", out, *quick) == 0
    assert read_json(out / "summary.json")["objects"]["rows"][-1][3] > 0.7

    assert run("export", out, "--out", tmp_path / "bundle") == 0
    out.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "data/train")
    truth = open_dataset(tmp_path / "new.jsonl")
    for name in ("moved", "bundle"):
        found = SceneGraphPredictor.from_pretrained(tmp_path / name)([x.image_path for x in truth])
        found = [replace(x, image_id=true.image_id) for x, true in zip(found, truth)]
        metrics = evaluate(truth, found, protocol="sg-benchmark-vg")["metrics"]
        assert metrics["objects/mAP"] > 0.6 and metrics["motifs/R@100"] > 0.1


@pytest.mark.parametrize("has_attributes", [False, True])
def test_a_file_without_relations(has_attributes, train, shapes, tmp_path):
    graphs = [
        without_relations(x, attributes=x.attributes[: None if has_attributes else 0])
        for x in open_dataset(shapes / "train.jsonl")
    ]
    write_jsonl(tmp_path / "a.jsonl", graphs)
    assert train(tmp_path / "a.jsonl") == 0
    summary = read_json(tmp_path / "run/summary.json")
    assert list(summary) == ["objects", *["attributes"] * has_attributes]
    assert run("export", tmp_path / "run", "--out", tmp_path / "a.onnx") == 0
    for model in ("run", "a.onnx"):
        predictor = SceneGraphPredictor.from_pretrained(tmp_path / model, box_threshold=0, top_k=3)
        graph = predictor(graphs[0].image_path)
        assert len(graph.boxes) and not len(graph.predicates)


def test_outside_detections(train, tiny_detr, shapes, tmp_path):
    found = tmp_path / "found.jsonl"
    images = shapes / "train", shapes / "test"
    assert run("detect", *images, "--model", tiny_detr, "--out", found) == 0
    assert train(shapes / "train.jsonl", "--val", shapes / "test.jsonl", "--detections", found) == 0
    predictions = open_dataset(tmp_path / "run/inference/test/sgdet/predictions.jsonl")
    saved = open_dataset(found).get(str(shapes / "test/0001.png"))
    np.testing.assert_allclose(predictions[1].boxes, saved.boxes, atol=1e-4)
    assert len(predictions[1].predicates) and (tmp_path / "run/inference/test/predcls").exists()


@pytest.mark.parametrize("name", samples.WRITERS)
def test_each_format_trains_directly(name, train, tmp_path):
    samples.write_photos(tmp_path / "images")
    assert train(samples.WRITERS[name](tmp_path)) == 0
    assert "from_photos" in read_json(tmp_path / "run/summary.json")


def test_a_class_that_only_the_validation_csv_has(train, tmp_path):
    header, first, *rest = samples.csv_rows()
    labels = samples.triplet_csv(tmp_path, [header, first]).rename(tmp_path / "train.csv")
    others = [row for row in rest if row[0] != first[0]]
    assert train(labels, "--val", val := samples.triplet_csv(tmp_path, [header, *others])) == 0
    names = read_model(tmp_path / "run").vocabulary.objects
    assert set(open_dataset(labels).vocabulary.objects) < set(names)
    assert set(open_dataset(val).vocabulary.objects) <= set(names)


def row(number, related=True, **more):
    """An image without pixels, in which the cup is unrelated."""
    boxes = {"person": [number, 2, 40, 30], "horse": [0, 15, 50, 47], "cup": [52, 1, 62, 10]}
    objects = [{"box": box, "label": label} for label, box in boxes.items()]
    triplet = {"subject": 0, "predicate": ["riding", "feeding"][number % 2], "object": 1}
    fields = {"id": f"p{number}", "width": 64, "height": 48, "objects": objects}
    return fields | {"triplets": [triplet] * related} | more


def prepared_ids(out):
    return [set(open_dataset(out / f"prepared/{x}.jsonl").positions) for x in ("train", "val")]


def test_a_users_prepared_files_are_kept(train, tmp_path):
    labels = write_lines(tmp_path / "labels.jsonl", *map(row, range(10)))
    (tmp_path / "run/prepared").mkdir(parents=True)
    mine = write_lines(tmp_path / "run/prepared/train.jsonl", *map(row, range(7)))
    before = contents(tmp_path)
    assert train(labels) == train(mine, "--overwrite") == 1 and contents(tmp_path) == before
    assert train(labels, "--resume") == 0
    assert len(open_dataset(tmp_path / "run/earlier/1/prepared/train.jsonl")) == 7


def test_one_key_changes_only_itself(train, tmp_path):
    labels = write_lines(tmp_path / "labels.jsonl", *map(row, range(10)))
    dropout = "MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.DROPOUT"
    assert train(labels) == 0
    usual = read_model(tmp_path / "run").config
    assert train(labels, "--overwrite", settings=(dropout, 0.3, "PREDICT.THRESHOLD", 0.123)) == 0
    usual["MODEL"]["ROI_RELATION_HEAD"]["PAIR_TRANSFORMER"]["DROPOUT"] = 0.3
    usual["PREDICT"]["THRESHOLD"] = 0.123
    usual["VALIDATION"]["THRESHOLDS"].remove("THRESHOLD")
    assert read_model(tmp_path / "run").config == usual


def test_changed_data_is_trained_on_or_refused(train, tmp_path):
    out, labels = tmp_path / "run", tmp_path / "labels.jsonl"
    original = list(map(row, range(10)))
    assert train(write_lines(labels, *original)) == 0
    trained, held_out = prepared_ids(out)
    before = contents(out)
    relabelled = [
        [x | {"objects": row(30)["objects"]} if x["id"] == min(ids) else x for x in original]
        for ids in (trained, held_out)
    ]
    for rows in (*relabelled, original[1:], [*original, row(10)]):
        write_lines(labels, *rows)
        for flags, steps in (([], 2), (["--resume"], 2), (["--resume"], 4)):
            assert train(labels, *flags, steps=steps) == 1 and contents(out) == before
    assert train(labels, "--overwrite", settings=("TEST.PROTOCOL", "none")) == 1
    assert contents(out) == before

    assert train(write_lines(labels, *original[::-1]), "--resume", steps=4) == 0
    assert prepared_ids(out) == [trained, held_out]
    assert read_model(out).checkpoint["iteration"] == 3
    assert train(write_lines(labels, *original, row(10)), "--overwrite") == 0
    assert "p10" in set.union(*prepared_ids(out))
    assert prepared_ids(out / "earlier/2") == [trained, held_out]

    labels.unlink()
    moved = tmp_path / "deeper/moved"
    moved.parent.mkdir()
    out.rename(moved)
    assert (
        run("train", "--config-file", moved / "config.yaml", "--resume", "SOLVER.MAX_ITER", 3) == 0
    )
    assert read_model(moved).checkpoint["iteration"] == 2 and not out.exists()


def test_a_files_own_splits_are_used(train, tmp_path, caplog):
    corners = [f"{role}_{x}" for role in ("subject", "object") for x in ("x1", "y1", "x2", "y2")]
    lines = [",".join(["image,width,height,split,subject,predicate,object", *corners])]
    for number, split in enumerate(["train"] * 4 + ["valid"] * 2 + ["test"] * 2):
        lines.append(f"{number}.jpg,64,48,{split},person,riding,horse,1,2,20,30,0,15,50,47")
    lines.append(lines[-1].replace("riding", "feeding"))  # only the test split has two on a pair
    lines.append("0.jpg,64,48,train,cup,,,52,1,62,10,,,,")  # so it is no list of triplets
    (labels := tmp_path / "data.csv").write_text("\n".join(lines))
    assert train(labels, settings=["PREPARE.INCOMPLETE", repr([str(labels)])]) == 0
    prepared = open_dataset(tmp_path / "run/prepared/train.jsonl")
    assert {len(x.verified_labels) for x in prepared} == {0}
    splits = [set(open_dataset(f"{labels}#{x}").positions) for x in ("train", "valid")]
    assert prepared_ids(tmp_path / "run") == splits
    assert read_model(tmp_path / "run").config["MODEL"]["ROI_RELATION_HEAD"]["RANKING"] != "top2"

    as_it_is = "--config-file", "VRD/freq.yaml", "--out", tmp_path / "freq", "--train", labels
    assert run("train", *as_it_is, "--val", f"{labels}#train") == 0
    assert f"4 images are in both {labels}#train and --val" in caplog.text


def test_validation_images_are_not_trained_on(train, tmp_path, capsys):
    labels = write_lines(tmp_path / "labels.jsonl", *map(row, range(6)))
    assert train(labels, "--val", labels) == 1 and "none to train on" in capsys.readouterr().err
    bare = write_lines(tmp_path / "bare.jsonl", row(7, related=False))
    assert train(labels, "--val", bare) == 1 and f"{bare}: none" in capsys.readouterr().err
    assert train(labels, "--val", write_lines(tmp_path / "val.jsonl", row(5), row(6))) == 0
    assert prepared_ids(tmp_path / "run") == [{f"p{n}" for n in range(5)}, {"p5", "p6"}]


def test_the_threshold_is_where_precision_and_recall_meet():
    fields = {"boxes": np.eye(4), "labels": [0] * 4, "vocabulary": Vocabulary(["a"], ["on"])}
    relations = [[0, 1, 0], [1, 2, 0], [2, 3, 0], [3, 0, 0]]
    truth = InMemoryDataset([SceneGraph.from_relations(relations[:2], **fields)])
    found = SceneGraph.from_relations(relations, triplet_scores=[0.9, 0.6, 0.4, 0.1], **fields)
    choice = best_result(score(truth, [found], "predcls", x / 40) for x in range(1, 39))
    assert choice.threshold == pytest.approx(0.5, abs=0.03) and choice.break_even == 1


def test_warnings_reach_the_terminal_once(train, shapes, tmp_path, capsys):
    graphs = list(open_dataset(shapes / "train.jsonl")[:6])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(graphs[0].image_path).save(tmp_path / "phone.jpg", exif=exif)
    write_jsonl(tmp_path / "a.jsonl", graphs[1:])
    write_jsonl(tmp_path / "b.jsonl", [replace(graphs[0], image_path=str(tmp_path / "phone.jpg"))])
    assert train(tmp_path / "a.jsonl", "--val", tmp_path / "b.jsonl") == 0
    assert capsys.readouterr().err.count("phone.jpg") == 1


def test_a_known_class_is_kept_whatever_its_capitals(train, tiny_default, shapes, tmp_path):
    graphs = open_dataset(shapes / "train.jsonl")[:6]
    names = graphs[0].names
    capitalised = replace(names, objects=[name.title() for name in names.objects])
    write_jsonl(tmp_path / "a.jsonl", [replace(x, vocabulary=capitalised) for x in graphs])
    settings = "MODEL.WEIGHTS", tiny_default, "SOLVER.BASE_LR", 1e-12
    assert train(tmp_path / "a.jsonl", settings=settings) == 0
    start, tuned = read_model(tiny_default), read_model(tmp_path / "run")
    rows = start.vocabulary.ids("objects", [name.lower() for name in tuned.vocabulary.objects])
    before = start.tensors["detector.class_weights"][rows]
    assert before.abs().max() > 1e-4
    torch.testing.assert_close(tuned.tensors["detector.class_weights"], before, atol=1e-6, rtol=0)


def test_a_run_cannot_overwrite_the_folder_that_it_starts_from(train, shapes, tmp_path, capsys):
    assert train(shapes / "test.jsonl") == 0
    before = contents(tmp_path / "run")
    settings = "MODEL.WEIGHTS", tmp_path / "run"
    assert train(shapes / "test.jsonl", "--overwrite", settings=settings) == 1
    assert "model_final.pth" in capsys.readouterr().err and contents(tmp_path / "run") == before


def test_a_box_without_the_only_attribute_is_a_negative(train, shapes, tmp_path):
    def ticked(graph):
        (colour,) = graph.names.ids("attributes", ["red"])
        kept = graph.attributes[graph.attributes[:, 1] == colour] * [1, 0]
        names = Vocabulary(graph.names.objects, attributes=["ticked"])
        return without_relations(graph, attributes=kept, vocabulary=names)

    write_jsonl(tmp_path / "a.jsonl", map(ticked, open_dataset(shapes / "train.jsonl")))
    settings = "PREDICT.ATTRIBUTE_THRESHOLD", 0.0, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1.0
    assert train(tmp_path / "a.jsonl", settings=settings) == 0  # though it detects no box
    assert read_model(tmp_path / "run").config["MODEL"]["ROI_ATTRIBUTE_HEAD"]["COMPLETE_LABELS"]
    truth = open_dataset(tmp_path / "run/prepared/val.jsonl")
    share = sum(len(x.attributes) for x in truth) / sum(len(x.boxes) for x in truth)
    precision, recall, _ = read_json(tmp_path / "run/summary.json")["attributes"]["rows"][0]
    assert 0 < share < 1 and (precision, recall) == (pytest.approx(share), 1)


def test_both_sides_of_a_split_get_rare_attributes(shapes):
    graphs = [without_relations(x) for x in open_dataset(shapes / "train.jsonl")[:10]]
    for first in range(9):
        rare = {graph.image_id for graph in graphs[first : first + 2]}
        kept = [
            x if x.image_id in rare else replace(x, attributes=x.attributes[:0]) for x in graphs
        ]
        assert len(hold_out(kept, 0.2) & rare) == 1


def test_detections_are_tested_on_the_held_out_images(train, shapes, tmp_path):
    graphs = open_dataset(shapes / "train.jsonl")
    found = [without_relations(x, scores=np.full(len(x.boxes), 0.75)) for x in graphs]
    write_jsonl(tmp_path / "found.jsonl", found)
    assert train(shapes / "train.jsonl", "--detections", tmp_path / "found.jsonl") == 0
    predictions = open_dataset(tmp_path / "run/inference/val/sgdet/predictions.jsonl")
    assert {score for graph in predictions for score in graph.scores} == {0.75}
