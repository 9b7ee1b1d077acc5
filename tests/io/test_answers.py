"""Answers as language models give them."""

import json
import random

import numpy as np
import pytest
from helpers import ROOT

from sgg_d2 import (
    InputError,
    SceneGraph,
    Vocabulary,
    evaluate,
    open_answers,
    open_dataset,
    write_jsonl,
)
from sgg_d2.cli import main
from sgg_d2.graph.dataset import InMemoryDataset
from sgg_d2.io.answer_text import parse_answer

CASES = ROOT / "tests/fixtures/answers"
NAMES = Vocabulary(["goat", "hay cart", "leaf", "man", "men"], ["near", "pulling"])
GOAT, CART = [100, 200, 450, 900], [500, 50, 900, 300]  # in thousandths
BOXES = np.array([GOAT, CART]) * [0.8, 0.6, 0.8, 0.6]
TRUTH = InMemoryDataset(
    SceneGraph.from_relations(
        [[0, 1, 1]], boxes=BOXES, labels=[0, 1], vocabulary=NAMES, image_id=x, width=800, height=600
    )
    for x in "abc"
)


def answer(boxes=(GOAT, CART), more=()):
    objects = [{"id": name, "bbox": box} for name, box in zip(("goat.1", "hay_cart.2"), boxes)]
    pulling = {"subject": "goat.1", "predicate": "pulling", "object": "hay_cart.2"}
    return json.dumps({"objects": objects, "relationships": [pulling, *more]})


def written(folder, texts, **fields):
    rows = [{"id": x, "answer": text, **fields} for x, text in zip("abc", texts)]
    (folder / "answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "answers.jsonl"


def score(path, protocol="tang", *options):
    return evaluate(TRUTH, open_answers(path, TRUTH, *options), protocol=protocol)


WITH_BOXES = [
    answer(),
    f"Sure [1]! The format is [x1, y1]:\n```json\n{answer()}\n```\nAnything {{else}}?",
    f'<think>{{"objects": ["dog"]}}</think><answer>{answer()}</answer>',
    f"A draft: {answer([CART, GOAT])}\nCorrected: {answer()}",
    f'{{"Scene Graph": {answer().replace("objects", "Objects")}}}',
    f'```json\n[{{"bbox_2d": {GOAT}, "label": "Goats"}}, {{"bbox_2d": {CART}, "label": "hay-cart"}}'
    ']\n``` and ```[{"subject": 0, "relation": "Pulling", "object": 1}]```',
    f'[{{"subject": {{"name": "goat", "box_2d": {GOAT}}}, "predicate": "pulling", '
    f'"object": {{"name": "hay cart", "box_2d": {CART}}}}}]',
    f'{{"subject": "goat", "subject_box": {GOAT}, "predicate": "pulling", "object": "hay cart", '
    '"object_box": {"x1": 500, "y1": 50, "x2": 900, "y2": 300}}',
    f'{{"objects": {{"goat_1": {GOAT}, "hay cart 1": {CART}}}, '
    '"triplets": [["goat_1", "pulling", "hay cart 1"]]}',
    f'{{"nodes": [{{"id": 7, "class": "goat", "box": {GOAT}, "relations": [{{"name": "pulling", '
    f'"object": 3}}]}}, {{"id": 3, "class": "hay cart", "box": {CART}}}]}}',
    f'[{{"bbox_2d": {GOAT}, "label": "goat"}}, {{"bbox_2d": {CART}, "label": "hay cart"}}]\n'
    "(goat, pulling, hay cart)",
    f"<ref>goat</ref><box>[{GOAT}]</box> <ref>hay cart</ref><box>[{CART}]</box>\n"
    "(goat, pulling, hay cart)",
    f"A <ref>goat</ref><box>[{GOAT}]</box> is <pred>pulling</pred><box>[{GOAT}]</box>"
    f"<box>[{CART}]</box> a <ref>hay cart</ref><box>[{CART}]</box>.",
]
WITHOUT_BOXES = [
    '[{"subject": "goat", "predicate": "pulling", "object": "hay cart"}]',
    '[["goat", "pulling", "hay cart"]]',
    '{"objects": ["goat", "hay cart"], "relations": ["goat -> pulling -> hay cart"]}',
    "As (subject, predicate, object):\n* (**goat**, pulling, `hay cart`)",
    "1. (goat, pulling, hay cart)\nThat is all (I think).",
]


@pytest.mark.parametrize("text", WITH_BOXES + WITHOUT_BOXES)
def test_the_usual_forms_of_a_right_answer(text, tmp_path):
    path = written(tmp_path, [text] * 3)
    result = score(path, "names")
    assert result["metrics"]["triplet/F1"] == result["answers"]["valid"] == 1
    if text in WITH_BOXES:
        assert score(path, "tang", "thousandths")["metrics"]["R@20"] == 1
    else:
        with pytest.raises(InputError, match="--protocol names"):
            score(path)


def test_plain_json_may_have_its_classes_in_its_ids(tmp_path):
    (tmp_path / "a.json").write_text(answer())
    assert open_dataset(tmp_path / "a.json")[0].triplets()[0][:3] == ("goat", "pulling", "hay_cart")
    (tmp_path / "a.json").write_text(answer().replace("goat.1", "o1"))
    with pytest.raises(InputError, match="object 0"):
        open_dataset(tmp_path / "a.json")


def test_qwens_grounding_tokens():
    text = "<|object_ref_start|>goat<|object_ref_end|><|box_start|>(1,2),(30,40)<|box_end|>"
    assert [x[:2] for x in parse_answer(text).objects] == [("goat", (1, 2, 30, 40))]


NEAR = {"subject": "goat.1", "predicate": "near"}


@pytest.mark.parametrize(
    "text, kinds, num_triplets, recall",
    [
        ("I cannot see the image.", ["no scene graph"], 0, 0),
        (None, ["no scene graph"], 0, 0),
        ("[]", [], 0, 0),
        (f"<think>{answer()}", ["no scene graph"], 0, 0),
        (answer(more=[NEAR | {"object": "leaf"}])[:-6], ["cut off"], 1, 1),
        (answer()[:-8], ["cut off"], 0, 0),
        (answer().replace('"', "'").replace("}]", "},]"), ["malformed JSON"], 1, 1),
        (answer(more=[NEAR]), ["bad relation"], 1, 1),
        (answer(more=[NEAR | {"object": 9}]), ["bad relation"], 1, 1),
        (answer(more=[NEAR | {"object": "rope.7"}]), ["unknown object"], 2, 1),
        (answer([GOAT, [None] * 4]), ["bad box"], 1, 0),
        (answer([GOAT, ["x1", "y1", "x2", "y2"]]), ["bad box"], 1, 0),
        (answer([GOAT, CART[::-1]]), ["bad box"], 1, 0),
        (answer().replace("[{", '[{"bbox": [1, 2, 3, 4]}, {', 1), ["bad object"], 1, 1),
    ],
)
def test_a_fault_loses_only_what_it_touches(text, kinds, num_triplets, recall, tmp_path):
    answers = open_answers(written(tmp_path, [text, answer()]), TRUTH, "thousandths")
    assert [fault.kind for fault in answers[0].answer.faults] == kinds
    assert len(answers[0].predicates) == num_triplets
    result = evaluate(TRUTH, answers, protocol="tang")
    # This protocol would skip the images without triplets, were they not answers.
    assert result["metrics"]["R@20"] == pytest.approx((recall + 1) / 3)
    assert result["answers"]["valid"] == (2 - len(kinds)) / 3
    assert result["answers"]["faults"] == dict.fromkeys([*kinds, "no answer"], 1)


def test_no_text_raises_an_error(tmp_path):
    rng = random.Random(0)
    noise = [*'[]{}"(),:<>\\', "null", "1e999", "\ud800", "[" * 3000, "```", "9" * 5000, ""]
    texts = {}
    for index in range(400):
        text = rng.choice(WITH_BOXES + WITHOUT_BOXES)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(noise) + text[at + rng.choice((0, 1, 9)) :]
        texts[index] = text.encode(errors="replace").decode()
    (tmp_path / "a.json").write_text(json.dumps(texts))
    graphs = list(open_answers(tmp_path / "a.json", TRUTH))
    assert 50 < sum(len(graph.predicates) > 0 for graph in graphs) < len(graphs) == 400


X1, Y1, X2, Y2 = BOXES.T


@pytest.mark.parametrize(
    "coordinates, columns, fields",
    [
        ("thousandths,xyxy", np.transpose([GOAT, CART]), {}),
        ("thousandths,yxyx", np.transpose([GOAT, CART])[[1, 0, 3, 2]], {}),
        ("fractions,xyxy", np.transpose([GOAT, CART]) / 1000, {}),
        ("pixels,xywh", [X1, Y1, X2 - X1, Y2 - Y1], {}),
        ("pixels,cxcywh", [(X1 + X2) / 2, (Y1 + Y2) / 2, X2 - X1, Y2 - Y1], {}),
        ("pixels,xyxy", BOXES.T, {"input_width": 400, "input_height": 300}),
        ("448x224", np.transpose([GOAT, CART]) * [[0.448], [0.224], [0.448], [0.224]], {}),
        ("resized", BOXES.T / 2, {"box_scale": [400, 300]}),
        ("resized", BOXES.T / 2, {"width": 400, "height": 300}),
    ],
)
def test_coordinates(coordinates, columns, fields, tmp_path):
    path = written(tmp_path, [answer(np.transpose(columns).tolist())] * 3, **fields)
    assert open_answers(path, TRUTH, coordinates)[0].boxes == pytest.approx(BOXES)
    if "," in coordinates:
        with pytest.raises(InputError, match=f"--coordinates {coordinates}"):
            score(path, "tang", "fractions,yxyx")


def test_stray_boxes_stop_the_scoring_until_the_coordinates_are_stated(tmp_path):
    path = written(tmp_path, [answer([[900, 0, 999, 50], [0, 900, 50, 999]])] * 3)
    with pytest.raises(InputError, match="--coordinates"):
        score(path)
    assert score(path, "tang", "thousandths")["metrics"]["R@20"] == 0
    for coordinates, cause in (
        ("resized", "line 1"),
        ("inches", "inches"),
        ("pixels,xxyy", "xxyy"),
    ):
        with pytest.raises(InputError, match=cause):
            score(path, "tang", coordinates)


def test_names(tmp_path):
    (tmp_path / "aliases.txt").write_text("man, guy\ntowing, pulling\n")
    said = ["Leaves", "men", "guys", "HAY_CARTS", "rope.1", "Dog"]
    path = written(
        tmp_path, [json.dumps([[x, "towing", "goat"] for x in said]), '[["dog", "of", "man"]]']
    )
    answers = open_answers(path, TRUTH, aliases=tmp_path / "aliases.txt")
    triplets = answers[0].triplets()
    assert [x.subject for x in triplets] == ["leaf", "men", "man", "hay cart", "rope", "dog"]
    assert {x.predicate for x in triplets} == {"pulling"}
    unmatched = evaluate(TRUTH, answers, protocol="names")["answers"]["unmatched"]
    assert list(unmatched["objects"].items()) == [("dog", 2), ("rope", 1)]
    assert unmatched["predicates"] == {"of": 1}


@pytest.mark.parametrize("scores, recall", [((None, None), 1), ((0.2, 0.9), 0), ((None, 0.9), 1)])
def test_answers_rank_by_their_scores_or_else_in_their_order(scores, recall, tmp_path):
    content = json.loads(answer(more=[NEAR | {"object": "hay_cart.2"}]))
    for relation, value in zip(content["relationships"], scores):
        relation["confidence"] = value
    result = score(written(tmp_path, [json.dumps(content)] * 3), "tang", "thousandths")
    assert result["metrics"]["R@20"] == recall
    assert any("order" in text for text in result["warnings"]) == (None in scores)


def run(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    out, err = capsys.readouterr()
    return err if status else json.loads(out)


@pytest.mark.parametrize("layout", ["lines", "list", "mapping", "texts", "r1-sgg"])
def test_the_layouts_of_a_file_of_answers(layout, tmp_path, capsys):
    write_jsonl(tmp_path / "truth.jsonl", TRUTH)
    text = answer(BOXES.tolist())
    path = tmp_path / "answers.json"
    if layout == "lines":
        path = written(tmp_path, [[text]] * 3)
    elif layout == "list":
        path.write_text(json.dumps([{"image": f"{x}.jpg", "output": text} for x in "abc"]))
    elif layout == "mapping":
        path.write_text(json.dumps({f"{x}.jpg": text for x in "abc"}))
    else:
        (path := tmp_path / "answers").mkdir()
        for x in "abc":
            record = {"image_id": x, "response": answer(), "box_scale": [1000.0, 1000.0]}
            name, content = (
                (f"{x}.txt", f"Here: {text}")
                if layout == "texts"
                else (f"{x}.json", json.dumps(record))
            )
            (path / name).write_text(content)
    assert run(capsys, "evaluate", tmp_path / "truth.jsonl", path)["metrics"]["motifs/R@20"] == 1


@pytest.mark.parametrize(
    "case, flags, valid",
    [
        ("boxes-in-thousandths", ["--coordinates", "thousandths"], 1),
        ("one-bad-answer", ["--answers"], 1 / 3),
    ],
)
def test_plain_json_is_strict_and_its_error_names_the_flag(case, flags, valid, capsys):
    command = ["evaluate", CASES / case / "truth.jsonl", CASES / case / "answers.json"]
    assert " ".join(flags) in run(capsys, *command)
    result = run(capsys, *command, *flags)
    assert (result["metrics"]["motifs/R@50"], result["answers"]["valid"]) == (1, valid)


def test_compare_applies_the_flags_only_to_answers(tmp_path, capsys):
    truth = tmp_path / "truth.jsonl"
    write_jsonl(truth, TRUTH)
    first = written(tmp_path, [answer()] * 3).rename(tmp_path / "first.jsonl")
    second = written(tmp_path, [answer(BOXES.tolist())] * 3)
    flag = "--coordinates"
    for arguments in ([truth, flag, "thousandths"], [second, flag, "thousandths", flag, "pixels"]):
        rows = run(capsys, "compare", truth, first, *arguments)["scores"]["rows"]
        assert [row[3] for row in rows] == [1, 1]
    assert flag in run(capsys, "evaluate", truth, truth, flag, "thousandths")


def test_a_broken_record_is_an_error_because_a_program_wrote_it(tmp_path):
    path = written(tmp_path, [answer()])
    good = path.read_text()
    for line in ('{"id": "b", "answer": "', '{"answer": "[]"}', good):
        path.write_text(good + line)
        with pytest.raises(InputError, match="line 2"):
            score(path, "names")


def test_ground_truth_without_boxes(tmp_path, capsys):
    truth = tmp_path / "truth.jsonl"
    triplets = [["goat", "pulling", "hay cart"], ["man", "near", "goat"]]
    truth.write_text(json.dumps({"id": "a", "triplets": triplets}))
    command = ["evaluate", truth, written(tmp_path, [answer()]), "--protocol", "names"]
    assert run(capsys, *command)["metrics"]["triplet/F1"] == pytest.approx(2 / 3)
    truth.write_text(json.dumps({"id": "a", "triplets": [["goat", "pulling"]]}))
    assert "line 1" in run(capsys, *command)


TRUE_TEXT = "(goat, pulling, hay cart)"
TRUE_GRAPH = {"triplets": [["goat", "pulling", "hay cart"]]}


@pytest.mark.parametrize(
    "record, error",
    [
        ({"answer": TRUE_TEXT, "prediction": "No."}, "prediction"),
        (json.loads(answer()) | {"response": "No."}, "objects"),
        ({"said": "No.", "ground_truth": TRUE_GRAPH}, "no record has an answer"),
        ({"predict": "No.", "label": TRUE_GRAPH}, None),
        ({"text": TRUE_TEXT, "response": "No."}, None),
        ({"relations": [], "reference": TRUE_GRAPH}, None),
    ],
)
def test_ground_truth_in_a_record_is_never_taken_for_the_answer(record, error, tmp_path, capsys):
    write_jsonl(tmp_path / "truth.jsonl", TRUTH)
    (path := tmp_path / "said.jsonl").write_text(json.dumps({"id": "a", **record}))
    flags = [] if "response" in record else ["--answers"]
    result = run(capsys, "evaluate", tmp_path / "truth.jsonl", path, "--protocol", "names", *flags)
    if error:
        assert error in result and str(path) in result
    else:
        assert result["metrics"]["triplet/recall"] == 0


def test_a_failed_first_request_is_a_miss(tmp_path, capsys):
    write_jsonl(tmp_path / "truth.jsonl", TRUTH)
    rows = [{"id": "a", "error": "429"}, {"id": "b", "answer": TRUE_GRAPH}]
    (path := tmp_path / "said.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = run(capsys, "evaluate", tmp_path / "truth.jsonl", path, "--protocol", "names")
    assert result["metrics"]["triplet/recall"] == result["answers"]["valid"] == 1 / 3


def test_true_pixels_beside_another_stated_size_stop_the_scoring(tmp_path):
    path = written(tmp_path, [answer(BOXES.tolist())] * 3, input_width=1600, input_height=1200)
    with pytest.raises(InputError, match="--coordinates pixels"):
        score(path)


def test_ground_truth_without_boxes_keeps_its_names(tmp_path, capsys):
    truth = tmp_path / "truth.jsonl"
    triplets = [["player 1", "next_to", "TV"], ["goat.1", "near", "goat.2"]]
    truth.write_text(json.dumps({"id": "a", "triplets": triplets}))
    names = Vocabulary(["player 1", "TV", "goat"], ["next_to", "near"])
    fields = {"boxes": [[0, 0, 9, 9]] * 4, "labels": [0, 1, 2, 2], "vocabulary": names}
    graph = SceneGraph.from_relations([[0, 1, 0], [2, 3, 1]], image_id="a", **fields)
    write_jsonl(tmp_path / "same.jsonl", [graph])
    other = written(tmp_path, ["(player 2, next to, tv) (goat, near, goat)"])
    for path, f1 in ((tmp_path / "same.jsonl", 1), (other, 0.5)):
        result = run(capsys, "evaluate", truth, path, "--protocol", "names")
        assert result["metrics"]["triplet/F1"] == f1
    assert "--protocol names" in run(capsys, "evaluate", truth, tmp_path / "same.jsonl")


@pytest.mark.parametrize(
    "text",
    [
        'Actions: [["a", "on", "b"]] Positions: [["b", "under", "a"]]',
        'Draft: [["a", "on", "b"], ["b", "on", "c"]] Then: [["a", "on", "b"], ["b", "under", "a"]]',
        '["a", "on", "b"]\n["b", "under", "a"]',
    ],
)
def test_several_lists_add_up_unless_one_corrects_another(text):
    assert [x[2] for x in parse_answer(text).relations] == ["on", "under"]


@pytest.mark.parametrize("content", [None, '{"id": "a", "objects": [{"box": 1}]}', '{"id": "a", '])
def test_other_bad_ground_truth_keeps_its_own_error(content, tmp_path, capsys):
    truth = tmp_path / "truth.jsonl"
    if content:
        truth.write_text(content)
    error = run(capsys, "evaluate", truth, written(tmp_path, [answer()]))
    assert str(truth) in error and "--protocol" not in error


@pytest.mark.parametrize(
    "truth, said",
    [
        ({"rels": TRUE_GRAPH["triplets"]}, {"rels": TRUE_GRAPH["triplets"]}),
        ({"annotations": TRUE_GRAPH["triplets"]}, {"output": None, "text": TRUE_TEXT}),
        (TRUE_GRAPH | {"answer": "yes"}, {"answer": None, "response": TRUE_TEXT}),
        (TRUE_GRAPH | {"text": "A farm."}, {"scene_graph": TRUE_GRAPH, "text": "A farm."}),
        ({"triplets": [["Goat_1", "pulling", "hay cart"]]}, TRUE_GRAPH | {"prediction": True}),
    ],
)
def test_other_keys_of_a_record_do_not_hide_its_graph(truth, said, tmp_path, capsys):
    files = tmp_path / "truth.jsonl", tmp_path / "said.jsonl"
    for path, record in zip(files, (truth, said)):
        path.write_text(json.dumps({"id": "a", **record}))
    result = run(capsys, "evaluate", *files, "--protocol", "names", "--answers")
    assert result["metrics"]["triplet/F1"] == 1


def test_prose_adds_nothing_to_an_empty_list_of_relations():
    assert not parse_answer('I see three (man, horse, hat): {"relations": []}').relations
