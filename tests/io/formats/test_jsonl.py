import gzip
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TSV_SAMPLE, assert_same_graph, write_lines
from hypothesis import given
from hypothesis import strategies as st

from sgg_d2 import InputError, SceneGraph, Vocabulary, open_dataset, write_jsonl

BOX = {"box": [1, 2, 3, 4], "label": "person"}
TYPED = {
    "id": 7,
    "format": "a key of the user's own",
    "objects": [{**BOX, "attributes": ["tall"]}, {"box": [-1, 0, 9.5, 9], "label": "cheval é"}],
    "triplets": [{"subject": 0, "predicate": "on", "object": 1}],
}


@st.composite
def graphs(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    name_lists = st.lists(st.text(max_size=4), min_size=1, max_size=3, unique=True)
    names = Vocabulary(*(draw(name_lists) for _ in range(3)))
    c, k = len(names.objects), len(names.predicates)
    n = draw(st.integers(0, 4))
    p, a = (draw(st.integers(0, 5)) if n else 0 for _ in range(2))
    r = draw(st.integers(0, 6)) if p else 0
    owners = np.sort(rng.integers(n or 1, size=a))
    optional = {
        "scores": rng.random(n),
        "class_probs": rng.random((n, c + 1)),
        "class_boxes": rng.random((n, draw(st.sampled_from([1, c + 1])), 4)),
        "features": rng.normal(size=(n, 3)),
        "attribute_scores": rng.random(a).round(1),
        "predicate_probs": rng.random((p, k + 1)),
        "pair_features": rng.normal(size=(p, 2)),
        "triplet_scores": rng.random(r),
        "verified_labels": rng.integers(c, size=2),
        "image_path": "/photos/a.jpg",
        "normalized": True,
    }
    return SceneGraph(
        vocabulary=names,
        image_id=draw(st.text(max_size=5)),
        boxes=rng.normal(size=(n, 4)) * 100,
        labels=rng.integers(c, size=n),
        attributes=np.column_stack([owners, rng.integers(len(names.attributes), size=a)]),
        pairs=rng.integers(n or 1, size=(p, 2)),
        triplet_pairs=rng.integers(p or 1, size=r),
        predicates=rng.integers(k, size=r),
        **draw(st.sampled_from([{}, {"width": 3, "height": 5}])),
        **{key: value for key, value in optional.items() if draw(st.booleans())},
    )


@given(graphs(), st.sampled_from(["a.jsonl", "a.jsonl.gz"]))
def test_every_field_comes_back(graph, name):
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(Path(folder, name), [graph], mode="sgcls")
        dataset = open_dataset(Path(folder, name))
        assert (len(dataset), dataset.mode) == (1, "sgcls")
        assert_same_graph(dataset[0], graph)


def test_a_file_of_version_1_opens_whole():
    dataset = open_dataset(ROOT / "tests/stored/scene_graphs_v1.jsonl")
    graph = dataset.get("a")
    assert (dataset.mode, graph.width, graph.height) == ("sgdet", 64, 48)
    assert graph.boxes.tolist() == [[4, 2, 26, 31], [1, 14, 63, 47]]
    assert graph.triplets() == [("person", "on", "horse", 0.328125, 0, 1)]
    assert graph.scores.tolist() == [0.5, 0.875]
    assert graph.class_probs[0].tolist() == [0.5, 0.125, 0.125, 0.25]
    assert graph.class_boxes.tolist() == [[[4, 2, 26, 31]], [[1, 14, 63, 47]]]
    assert graph.features[1].tolist() == [0.25, 3, 0, -1.5]
    assert graph.attributes.tolist() == [[0, 1], [1, 0], [1, 1]]
    assert graph.attribute_scores.tolist() == [0.75, 0.5, 0.25]
    assert graph.predicate_probs.tolist() == [[0.75, 0.0625, 0.0625, 0.125]]
    assert graph.pair_features.tolist() == [[2, -0.5, 8]]
    assert graph.verified_labels.tolist() == [2]
    assert graph.read_image().shape == (48, 64, 3)


@pytest.mark.parametrize(
    "save",
    [
        lambda line: line,
        lambda line: b"\xef\xbb\xbf" + line + b"\r\n",
        lambda line: b"\n \r\n  " + line + b" \n\n",
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL.gz"])
def test_a_file_typed_by_hand(tmp_path, save, name):
    data = save(json.dumps(TYPED, ensure_ascii=False).encode())
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path / name)))  # as spawned workers get it
    assert dataset.vocabulary == Vocabulary(["cheval é", "person"], ["on"], ["tall"])
    (graph,) = dataset
    assert (graph.image_id, graph.width) == ("7", None)
    assert graph.boxes.tolist() == [[1, 2, 3, 4], [-1, 0, 9.5, 9]]
    assert graph.triplets() == [("person", "on", "cheval é", None, 0, 1)]


def test_pictures_move_with_the_file_or_inside_it(tmp_path):
    source = open_dataset(TSV_SAMPLE / "train.yaml")[0]
    (tmp_path / "old").mkdir()
    (tmp_path / "old/a.png").write_bytes(source.image_bytes())
    beside = SceneGraph(boxes=[], labels=[], image_id="b", image_path=str(tmp_path / "old/a.png"))
    write_jsonl(tmp_path / "old/set.jsonl", [source, beside])
    (tmp_path / "old").rename(tmp_path / "new")
    for graph in open_dataset(tmp_path / "new/set.jsonl"):
        assert (graph.image_bytes(), graph.width) == (source.image_bytes(), 64)


@pytest.mark.parametrize(
    "record, message",
    [
        ([1], "Expected `object`, got `array`"),
        ({"objects": []}, 'there is no "id"'),
        ({"id": "b"}, "missing required field `objects`"),
        ({"id": "b", "objects": [], "relations": [], "triplets": []}, '"relations"'),
        (
            {"id": "b", "objects": [BOX, {"label": "person"}]},
            r"objects\[1\]: .*missing required field `box`",
        ),
        (
            {"id": "b", "objects": [BOX, {**BOX, "box": [1, 2]}]},
            r"objects\[1\].box: Expected `array` of length 4",
        ),
        ({"id": "b", "objects": [{**BOX, "label": 3}]}, "label: Expected `str`, got `int`"),
        ({"id": "b", "objects": [{**BOX, "score": float("nan")}]}, "not a finite number"),
        ({"id": "b", "objects": [{**BOX, "feature": "?"}]}, "feature: Invalid base64"),
        ({"id": "b", "objects": [{**BOX, "probs": [1]}]}, "has 1 values, but needs 3"),
        ({**TYPED, "id": "b", "objects": [BOX]}, "index 1 in entry 0"),
        ({**TYPED, "id": "b", "pairs": []}, 'triplet 0 is not among the "pairs"'),
        (TYPED, r"image id '7' .*line 1"),
    ],
)
def test_bad_lines_are_named(tmp_path, record, message):
    path = write_lines(tmp_path / "a.jsonl", TYPED, record)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{message}"):
        dataset = open_dataset(path)
        [dataset.get(image_id) for image_id in dataset.positions]


def test_a_newer_version_is_refused(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", {"format": "sgg_d2.scene_graphs", "version": 2})
    with pytest.raises(InputError, match=r"line 1: format version 2 is unknown.*upgrade"):
        open_dataset(path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", TYPED)
    before, graph = path.read_bytes(), open_dataset(path)[0]
    stranger = SceneGraph(boxes=[[0, 0, 1, 1]], labels=[0], vocabulary=Vocabulary(["cow"]))
    with pytest.raises(InputError, match="unknown object class 'cow'"):
        write_jsonl(path, iter([graph, stranger]))
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".jsonl", ".tsv"])
def test_a_box_without_a_score_among_scored_ones_names_its_file(tmp_path, caplog, suffix):
    path = tmp_path / f"mixed{suffix}"
    if suffix == ".jsonl":
        write_lines(path, {"id": "a", "objects": [BOX | {"score": 0.5}, BOX]})
    else:
        box = {"rect": BOX["box"], "class": "person"}
        path.write_text(f"a\t{json.dumps([box | {'conf': 0.5}, box])}\n")
    graph = open_dataset(path, vocabulary=Vocabulary(["person"]))[0]
    assert graph.scores.tolist() == [0.5, 1]
    assert str(path) in caplog.text
