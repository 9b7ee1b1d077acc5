"""Label Studio's tasks and export, and the triplet CSV that `convert` writes."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT, assert_same_graph, write_lines
from PIL import Image

from sgg_d2 import InputError, open_dataset
from sgg_d2.cli import main
from sgg_d2.io.check import audit

FILES = ROOT / "tests/fixtures/label-studio"
OBJECTS = [
    {"box": [10, 10, 60, 90], "label": "person", "attributes": ["red", "tall"]},
    {"box": [100, 30, 180, 90], "label": "ladder & <co>"},
]
TRIPLETS = [(0, "climbing", 1), (0, "holding", 1), (1, "next to", 0)]


@pytest.fixture
def site(tmp_path):
    """Ground truth for a plain photo and for one with an EXIF rotation."""
    (tmp_path / "photos").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "photos/site 1.jpg")
    Image.new("RGB", (200, 100)).save(tmp_path / "photos/phone.jpg", exif=exif)
    triplets = [dict(zip(("subject", "predicate", "object"), x)) for x in TRIPLETS]
    records = [
        {"id": name, "image": f"photos/{name}.jpg", "objects": OBJECTS, "triplets": triplets}
        for name in ("site 1", "phone")
    ]
    return write_lines(tmp_path / "site.jsonl", *records)


def assert_same_labels(found, wanted):
    for graph, other in zip(open_dataset(found), open_dataset(wanted), strict=True):
        np.testing.assert_allclose(graph.boxes, other.boxes, atol=1e-3)
        assert_same_graph(graph.with_vocabulary(other.names), other, ignore=("boxes",))


def test_what_a_real_server_exported_after_our_tasks_were_submitted(site):
    """Its third task was left unlabelled. The tasks' "document_root" has been taken out."""
    export = shutil.copy(FILES / "exported-by-1.23.json", site.parent)
    assert_same_labels(export, site)
    assert "1 tasks that were skipped" in open_dataset(export).unread[0]


def test_uploaded_photos_and_a_relation_drawn_backwards():
    (graph,) = open_dataset(FILES / "uploaded.json")
    assert (graph.image_id, graph.boxes[0].tolist()) == ("101", [10, 10, 60, 90])
    wanted = [("person", "riding", "horse"), ("person", "wearing", "hat")]
    assert [x[:3] for x in graph.triplets()] == wanted


def test_tasks_are_upright_and_read_back_from_anywhere(site, tmp_path_factory):
    tasks = site.with_name("a.label-studio.json")
    assert main(["convert", str(site), str(tasks)]) == 0
    box = json.loads(tasks.read_text())[1]["annotations"][0]["result"][0]
    assert (box["original_width"], box["value"]["y"], box["value"]["width"]) == (100, 5, 80)
    labels = ElementTree.parse(site.with_name("a.label-studio.xml")).iter("Label")
    assert {x.get("value") for x in labels} == {"person", "ladder & <co>"}
    assert_same_labels(shutil.copy(tasks, tmp_path_factory.mktemp("downloads")), site)


def test_a_models_output_is_offered_as_predictions_and_is_no_ground_truth(site):
    objects = [{"box": [1, 1, 9, 9], "label": "person", "score": 0.5}]
    write_lines(site, {"id": "a", "image": "photos/phone.jpg", "objects": objects})
    tasks = site.with_name("a.label-studio.json")
    assert main(["convert", str(site), str(tasks)]) == 0
    with pytest.raises(InputError, match="no task has been submitted"):
        open_dataset(tasks)


def test_a_repeated_triplet_is_reported_as_lost(site, capsys):
    triplets = [{"subject": 0, "predicate": "on", "object": 1}] * 2
    write_lines(site, {"image": "photos/phone.jpg", "objects": OBJECTS, "triplets": triplets})
    assert main(["convert", str(site), str(site.with_name("a.label-studio.json"))]) == 0
    assert "repeated triplets (in 1 images)" in capsys.readouterr().err


def edited(tmp_path, index, **changes):
    (task,) = json.loads((FILES / "uploaded.json").read_text())
    result = task["annotations"][0]["result"][index]
    result.get("value", result).update(changes)
    (tmp_path / "a.json").write_text(json.dumps([task]))
    return tmp_path / "a.json"


def test_both_directions_and_a_rotated_box(tmp_path):
    assert len(open_dataset(edited(tmp_path, 3, direction="bi"))[0].triplets()) == 3
    box = open_dataset(edited(tmp_path, 1, rotation=90, height=20, width=10))[0].boxes[1]
    np.testing.assert_allclose(box, [20, 30, 40, 50], atol=1e-4)


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (3, {"labels": []}, r"entry 0 \(101.jpg\): .*'r0' to 'r1'"),
        (3, {"to_id": "gone"}, "entry 0 .*'gone'"),
        (0, {"rectanglelabels": []}, "entry 0 .*'r0'"),
    ],
)
def test_faults_are_named(index, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_dataset(edited(tmp_path, index, **changes))


def test_a_csv_keeps_lone_boxes_empty_images_and_formulas_as_text(site):
    lone = {"id": "-1", "objects": [{"box": [1, 2, 3.5, 4], "label": "=1+1"}]}
    records = map(json.loads, site.read_text().splitlines())
    write_lines(site, *records, lone, {"id": "empty", "objects": []})
    table = site.with_name("a.csv")
    assert main(["convert", str(site), str(table)]) == 0
    assert ",'=1+1," in table.read_text("utf-8-sig")
    assert_same_labels(table, site)


@pytest.mark.parametrize("image_id, normalized", [("b", True), ("a ", False)])
def test_a_csv_refuses_what_it_would_read_back_wrongly(image_id, normalized, tmp_path, capsys):
    """Its boxes all have one unit, and its cells lose their outer spaces."""
    objects = [{"box": [0.1, 0.1, 0.5, 0.5], "label": "goat"}]
    other = {"id": image_id, "normalized": normalized, "objects": objects}
    source = write_lines(tmp_path / "a.jsonl", {"id": "a", "objects": OBJECTS}, other)
    assert main(["convert", str(source), str(tmp_path / "a.csv")]) == 1
    assert repr(image_id) in capsys.readouterr().err and not (tmp_path / "a.csv").exists()


def test_ground_truth_in_json_lines_becomes_annotations(shapes, tmp_path):
    truth = open_dataset(shapes / "test.jsonl")
    assert main(["convert", str(truth.path), str(tmp_path / "a.label-studio.json")]) == 0
    again = open_dataset(tmp_path / "a.label-studio.json")
    assert [x.to_text() for x in again] == [x.to_text() for x in truth]


def rectangle(label="goat", x=10, **value):
    value = {"x": x, "y": 10, "width": 40, "height": 50, "rectanglelabels": [label], **value}
    size = {"original_width": 200, "original_height": 100}
    return {"id": "r", "type": "rectanglelabels", **size, "value": value}


def export(path, *tasks):
    """Write tasks, each given as its image and its annotations."""
    tasks = [{"data": {"image": image}, "annotations": rest} for image, *rest in tasks]
    path.write_text(json.dumps(tasks))
    return path


def annotation(label="goat", day=1, **keys):
    return {"result": [rectangle(label)], "updated_at": f"2026-01-0{day}T10:00:00Z", **keys}


@pytest.mark.parametrize("name", ["relative.json", "same-names.json"])
def test_images_in_folders(name):
    path = ROOT / "tests/fixtures/files/label-studio-photo-folders" / name
    (result,) = audit([str(path)], images=False)
    assert (result.counts["boxes"], result.problems) == (2, [])
    graphs = list(open_dataset(path))
    assert [Path(x.image_path).parent.name for x in graphs if x.has_image] == ["north", "south"]


@pytest.mark.parametrize(
    "annotations, label, is_disputed",
    [
        ([annotation("a", 3), annotation("b", 2)], "a", True),
        ([annotation("a", 1, ground_truth=True), annotation("b", 2)], "a", False),
        ([annotation("a", 1), annotation("b", 2, was_cancelled=True)], "a", False),
        ([annotation("a", 1), annotation("a", 2)], "a", False),
    ],
)
def test_which_annotation_counts(annotations, label, is_disputed, tmp_path):
    dataset = open_dataset(export(tmp_path / "a.json", ("a.jpg", *annotations)))
    assert (dataset.vocabulary.objects, bool(dataset.dropped)) == ((label,), is_disputed)


@pytest.mark.parametrize("on_disk", ["my goat (1).jpg", "0a1b2c3d-my_goat_1.jpg"])
def test_an_upload_is_found_under_its_own_name_or_the_servers(on_disk, tmp_path):
    (tmp_path / on_disk).touch()
    path = export(tmp_path / "a.json", ("/data/upload/3/0a1b2c3d-my_goat_1.jpg", annotation()))
    assert open_dataset(path)[0].image_path == str(tmp_path / on_disk)


def test_two_uploads_of_one_name_never_share_a_file(tmp_path):
    (tmp_path / "a.jpg").touch()
    tasks = [(f"/data/upload/3/0a1b2c3{n}-a.jpg", annotation()) for n in "12"]
    dataset = open_dataset(export(tmp_path / "a.json", *tasks))
    assert len(dataset.positions) == 2 and not any(graph.has_image for graph in dataset)


def test_a_box_ends_at_the_border_and_other_results_are_reported(tmp_path):
    results = [rectangle(x=-10, height=95), {"type": "keypointlabels"}]
    dataset = open_dataset(export(tmp_path / "a.json", ("a.jpg", {"result": results})))
    assert dataset[0].boxes.tolist() == [[0, 10, 60, 100]]
    assert "keypointlabels" in dataset.unread[0]


def predicted_tasks(folder, *names):
    """Return the tasks of a model's output for new images in folder/photos."""
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    objects = [{"box": [20, 10, 100, 60], "label": "sheep", "score": 0.5}]
    for name in names:
        Image.new("RGB", (200, 100)).save(folder / f"photos/{name}.jpg")
    records = [{"id": x, "image": f"photos/{x}.jpg", "objects": objects} for x in names]
    source, target = write_lines(folder / "p.jsonl", *records), folder / "p.label-studio.json"
    assert main(["convert", str(source), str(target), "--overwrite"]) == 0
    return json.loads(target.read_text())


def test_an_export_keeps_to_its_own_images(tmp_path, caplog):
    predicted_tasks(tmp_path, "a")
    (task,) = predicted_tasks(tmp_path / "site-b", "a")
    (path := tmp_path / "a.json").write_text(json.dumps([task | {"annotations": [annotation()]}]))
    own = tmp_path / "site-b/photos/a.jpg"
    assert open_dataset(path)[0].image_path == str(own)
    own.unlink()
    assert open_dataset(path)[0].image_path == str(own)
    shutil.rmtree(own.parent)  # as when the project has been moved
    assert open_dataset(path)[0].image_path == str(tmp_path / "photos/a.jpg")
    assert "site-b" in caplog.text


def test_a_second_round_of_labelling(tmp_path):
    """The first folder is predicted and imported again, with one more that has the same names."""
    first = predicted_tasks(tmp_path / "north", "a", "b")
    second = predicted_tasks(tmp_path / "north", "a", "b", "c")
    second += predicted_tasks(tmp_path / "south", "a")
    for task in first:
        task["annotations"] = [annotation("goat", 1)]
    second[1]["annotations"] = [annotation("cart", 2)]
    second[3]["annotations"] = second[3]["predictions"]  # accepted as it is
    (path := tmp_path / "export.json").write_text(json.dumps(first + second))
    wanted = {
        "north/photos/a.jpg": ("north/photos/a.jpg", "goat"),
        "b": ("north/photos/b.jpg", "cart"),
        "south/photos/a.jpg": ("south/photos/a.jpg", "sheep"),
    }
    again = tmp_path / "again.label-studio.json"
    assert main(["convert", str(path), str(again)]) == 0
    for dataset in map(open_dataset, (path, again)):
        assert wanted == {
            x.image_id: (os.path.relpath(x.image_path, tmp_path), x.names.objects[x.labels[0]])
            for x in dataset
        }
        assert all(np.allclose(x.boxes, [[20, 10, 100, 60]]) for x in dataset)


JOB_HEADER = {"format": "sgg_d2.scene_graphs", "version": 1, "job": {}}
SCORED_TRIPLET = {"subject": 0, "predicate": "climbing", "object": 1, "score": 0.5}


@pytest.mark.parametrize(
    ("header", "labels", "key"),
    [
        ([], {"objects": [OBJECTS[0] | {"score": 0.9}]}, "predictions"),
        ([], {"objects": OBJECTS, "triplets": [SCORED_TRIPLET]}, "predictions"),  # on given boxes
        ([JOB_HEADER], {"objects": []}, "predictions"),
        ([], {"objects": OBJECTS}, "annotations"),
    ],
)
def test_an_empty_image_is_a_finished_task_only_in_ground_truth(site, header, labels, key):
    empty = {"id": "a", "image": "photos/phone.jpg", "objects": []}
    other = {"id": "b", "image": "photos/site 1.jpg", **labels}
    source = write_lines(site.with_name("source.jsonl"), *header, empty, other)
    tasks = site.with_name("tasks.label-studio.json")
    assert main(["convert", str(source), str(tasks)]) == 0
    assert [set(task) for task in json.loads(tasks.read_text())] == [{"data", key}] * 2


def test_check_accepts_a_rotated_photo_that_label_studio_showed_upright(site):
    tasks = site.with_name("tasks.label-studio.json")
    assert main(["convert", str(site), str(tasks)]) == 0
    kinds = [{problem.kind for problem in audit([str(x)])[0].problems} for x in (site, tasks)]
    assert kinds == [{"rotated image"}, set()]
