"""Labels are read, or reported as not read. Boxes, paths and folders are never guessed wrongly."""

import json
import shutil
import unicodedata

import pytest
from helpers import ROOT, real_data, write_lines

from sgg_d2 import InputError, SceneGraph, Vocabulary, evaluate, open_dataset, write_jsonl
from sgg_d2.cli import main
from sgg_d2.io.check import audit
from sgg_d2.io.joining import ImageName, match_images
from sgg_d2.metrics.scorer import Scorer
from sgg_d2.metrics.statistics import Accumulator

FILES = ROOT / "tests/fixtures/files"
OBJECTS = [{"box": [4, 4, 20, 30], "label": "goat"}, {"box": [14, 4, 20, 30], "label": "cart"}]
IMAGE = {"image": "a.png", "objects": OBJECTS}
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [4, 4, 20, 30]}],
    "categories": [{"id": 1, "name": "goat"}],
}
CSV_BOX = "{0},{0}_x1,{0}_y1,{0}_x2,{0}_y2"
CSV = f"image,{CSV_BOX.format('subject')},predicate,{CSV_BOX.format('object')}"


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.mark.parametrize("name", ["one", "two", "three", "four", "five"])
def test_relations_under_other_keys(name):
    dataset = open_dataset(FILES / f"relations-under-other-keys/{name}.json")
    assert [x[:3] for x in dataset[0].triplets()] == [("goat", "pulling", "cart")]
    assert not dataset.dropped


@pytest.mark.parametrize(
    "name, content, key",
    [
        ("a.json", [IMAGE | {"spatial_relations": [[0, "on", 1]]}], "spatial_relations"),
        ("a.json", [IMAGE | {"meta": {"relations": [[0, "on", 1]]}}], "relations"),
        ("a.jsonl", IMAGE | {"triplets": [], "edges": [[0, "on", 1]]}, "edges"),
        ("a.json", COCO | {"triplets": [[1, 1, "on"]]}, "triplets"),
        ("a.json", COCO | {"hoi_annotations": [{"verb": 1}]}, "hoi_annotations"),
        ("a.csv", f"{CSV},predicate 2\na.png,a,1,1,5,5,on,b,2,2,6,6,near", "predicate 2"),
    ],
)
def test_unread_labels_are_a_problem_and_a_warning(name, content, key, tmp_path, caplog):
    path = written(tmp_path / name, content)
    (problem,) = audit([str(path)], images=False)[0].problems
    assert problem.kind == "unread labels" and key in problem.message
    open_dataset(path)
    assert key in caplog.text


def test_check_searches_a_whole_file_for_unread_labels(tmp_path):
    lines = [IMAGE | {"id": n, "note": "x" * 50_000} for n in range(30)]
    path = write_lines(tmp_path / "a.jsonl", *lines, IMAGE | {"edges": [[0, "on", 1]]})
    assert "edges" in audit([str(path)], images=False)[0].problems[0].message


def test_check_lists_what_a_graph_cannot_hold(capsys):
    assert main(["check", str(FILES / "psg/psg.json"), "--no-images"]) == 0
    printed = capsys.readouterr().out
    assert "masks" in printed and "No problems" not in printed


@pytest.mark.parametrize(
    "name, content, box",
    [
        ("a.json", [IMAGE | {"bbox_format": "xywh"}], [4, 4, 24, 34]),
        ("a.jsonl", IMAGE | {"box_format": "cxcywh"}, [-6, -11, 14, 19]),
        ("a.jsonl", IMAGE | {"objects": [OBJECTS[0] | {"bbox_mode": 1}]}, [4, 4, 24, 34]),
        ("a.jsonl", IMAGE | {"bbox_format": "xyxy"}, [4, 4, 20, 30]),
        ("a.json", COCO | {"bbox_format": "xyxy"}, [4, 4, 20, 30]),
    ],
)
def test_a_files_own_box_format_counts(name, content, box, tmp_path):
    assert open_dataset(written(tmp_path / name, content))[0].boxes[0].tolist() == box


@pytest.mark.parametrize(
    "records",
    [
        [IMAGE | {"bbox_format": "polar"}],
        [{"format": "sgg_d2.scene_graphs", "version": 1, "bbox_format": "xywh"}, IMAGE],
        [{"image": "a.png", "objects": [{"bbox": [30, 30, 5, 5], "name": "goat"}]}],
    ],
)
def test_a_box_format_that_cannot_be_followed_is_refused(records, tmp_path):
    with pytest.raises(InputError, match=r"a\.jsonl.*format"):
        list(open_dataset(write_lines(tmp_path / "a.jsonl", *records)))


def test_inverted_boxes_and_missing_scores_are_pointed_out(tmp_path, caplog):
    objects = [{"box": [30, 30, 5, 5], "label": "goat"}] * 3
    open_dataset(write_lines(tmp_path / "a.jsonl", {"id": 1, "objects": objects}))
    assert "3 of 3" in caplog.text
    partly_scored = IMAGE | {"objects": [OBJECTS[0], OBJECTS[1] | {"score": 0.5}]}
    assert "1 boxes" in open_dataset(written(tmp_path / "b.json", [partly_scored])).notes[0]


@pytest.mark.parametrize("name, content", [("a.jsonl", ""), ("a.json", "[]"), ("a.csv", CSV)])
def test_an_empty_source_replaces_nothing(name, content, tmp_path):
    target = written(tmp_path / "good.jsonl", IMAGE)
    assert main(["convert", str(written(tmp_path / name, content)), str(target), "--overwrite"])
    assert json.loads(target.read_text()) == IMAGE


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
@pytest.mark.parametrize(
    "name", ["images\\café.jpg", ".\\images\\café.jpg", "C:\\Users\\me\\set\\images\\café.jpg"]
)
def test_windows_paths(name, suffix, tmp_path):
    image = written(tmp_path / "images/café.jpg", "")
    content = {
        "jsonl": IMAGE | {"image": name},
        "json": COCO | {"images": [{"id": 1, "file_name": name}]},
        "csv": f"{CSV}\n{name},a,1,1,5,5,on,b,2,2,6,6",
    }
    (graph,) = open_dataset(written(tmp_path / f"a.{suffix}", content[suffix]))
    assert image.samefile(graph.image_path)


def test_case_accents_and_urls_in_paths(tmp_path):
    image = written(tmp_path / unicodedata.normalize("NFD", "Café 1.JPG"), "")
    for name in ("café 1.jpg", image.as_uri()):
        path = written(tmp_path / "a.json", [IMAGE | {"image": name}])
        assert open_dataset(path)[0].image_path == str(image)


def test_equal_names_in_other_folders_are_not_joined(caplog):
    truth = [ImageName("1", "day/a.jpg"), ImageName("2", "day/b.jpg")]
    rows = [ImageName("x", "day/a.jpg"), ImageName("y", "night/b.jpg")]
    assert match_images(truth, rows) == {"1": "x"} and "night/b.jpg" in caplog.text
    moved = [ImageName("x", "copy/a.jpg"), ImageName("y", "copy/b.jpg")]
    assert match_images(truth, moved) == {"1": "x", "2": "y"}


@pytest.mark.parametrize(
    "name", ["cvat-coco-attributes", "labelme-folder", "h5-zero-attributes", "yolo-dataset", "psg"]
)
def test_a_folder_opens_as_its_one_dataset(name):
    assert sum(len(graph.boxes) for graph in open_dataset(FILES / name))


def test_a_real_folder_and_its_split():
    folder = real_data("vg150-mini")
    assert (len(open_dataset(folder)), len(open_dataset(f"{folder}#test"))) == (1000, 751)


def test_a_folder_with_several_datasets_names_them(tmp_path):
    shutil.copy(FILES / "psg/psg.json", tmp_path)
    written(tmp_path / "unfinished.json", "{")
    with pytest.raises(InputError, match=r"psg\.json, .*unfinished\.json"):
        open_dataset(tmp_path)


def test_only_a_single_part_stands_in_for_a_built_in_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    written(tmp_path / "vcoco-photos/test.old.json", COCO)
    with pytest.raises(InputError, match=r"test\.json"):
        open_dataset("vcoco_test")
    written(tmp_path / "vcoco-photos/test.part0.json", COCO)
    assert len(open_dataset("vcoco_test")) == 1 and "part0" in caplog.text
    written(tmp_path / "vcoco-photos/test.part1.json", COCO)
    with pytest.raises(InputError, match="part1"):
        open_dataset("vcoco_test")


def test_stating_corners_loses_no_feature(tmp_path):
    record = IMAGE | {"bbox_format": "xyxy", "objects": [OBJECTS[0] | {"feature": [1, 2]}]}
    assert open_dataset(written(tmp_path / "a.jsonl", record))[0].features.tolist() == [[1, 2]]


def test_a_csv_keeps_predcls_scores_though_it_reorders_boxes(tmp_path, capsys):
    names = Vocabulary(["goat", "cart", "man"], ["near", "on", "unused"])
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]
    fields = {"boxes": boxes, "labels": [0, 1, 2], "vocabulary": names, "image_id": "a"}
    graph = SceneGraph.from_relations([[2, 0, 0], [1, 2, 1]], **fields)
    write_jsonl(tmp_path / "a.jsonl", [graph])
    assert main(["convert", str(tmp_path / "a.jsonl"), str(tmp_path / "a.csv")]) == 0
    assert "unused" in capsys.readouterr().err.partition("predicates")[2]
    truth = open_dataset(tmp_path / "a.csv")
    assert truth[0].boxes.tolist() != boxes
    metrics = evaluate(truth, [graph], protocol="tang", mode="predcls")["metrics"]
    assert metrics["R@20"] == metrics["A@20"] == 1
    # The viewer draws the matched rows on the prediction's own boxes.
    scorer = Scorer(truth, names, "tang", "predcls")
    rows = scorer.match([scorer.prepare(truth[0], graph)], Accumulator()).matcher.pred_rows
    assert set(zip(rows.subjects, rows.objects)) == {(2, 0), (1, 2)}


def test_a_trained_runs_folder_opens_as_its_predictions(tmp_path):
    written(tmp_path / "metrics.json", '{"iteration": 19}\n{"iteration": 39}\n')
    file = written(tmp_path / "inference/test/predcls/predictions.jsonl", IMAGE)
    assert open_dataset(tmp_path).path == file


def test_check_lists_a_bad_row_once(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", IMAGE, IMAGE | {"image": "b.png", "triplets": [[0]]})
    (result,) = audit([str(path)], images=False)
    assert [problem.kind for problem in result.problems] == ["unreadable row"]


def test_images_with_a_blank_split_are_named(tmp_path, caplog):
    row = "goat,0,0,9,9,on,cart,0,0,20,20"
    path = written(tmp_path / "a.csv", f"{CSV},split\nold.png,{row},train\nnew.png,{row},\n")
    assert len(open_dataset(f"{path}#train")) == 1 and "new.png" in caplog.text
