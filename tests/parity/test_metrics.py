"""The sg-benchmark-vg recalls against the reference's evaluator."""

import json

import numpy as np
import pytest
from helpers import FIXTURES

from sgg_d2 import SceneGraph, Vocabulary, evaluate, open_dataset, write_jsonl, write_tsv
from sgg_d2.cli import main
from sgg_d2.files import read_json


def expected_recalls(folder):
    values = read_json(folder / "expected.json").get("sg-benchmark", {})
    return {key: value for key, value in values.items() if key.startswith(("motifs/", "imp/"))}


CASES = [path.parent for path in sorted(FIXTURES.glob("metrics/*/expected.json"))]
each_case = pytest.mark.parametrize(
    "folder", [folder for folder in CASES if expected_recalls(folder)], ids=lambda p: p.name
)


def load(folder):
    truth, predicted = (read_json(next(folder.glob(f"{n}.json*"))) for n in ("gt", "predictions"))
    names = Vocabulary(truth["object_classes"], truth["predicate_classes"])

    def shared(image, *keys):
        return {"image_id": image["id"], "vocabulary": names, **{key: image[key] for key in keys}}

    def prediction(image):
        probs = np.zeros((len(image["pairs"]), len(names.predicates) + 1))
        for row, listed in zip(probs, image["predicate_scores"]):
            for predicate, probability in listed:
                row[predicate] = probability
        fields = shared(image, "boxes", "labels", "scores", "pairs")
        return SceneGraph(predicate_probs=probs, **fields)

    graphs = [
        SceneGraph.from_relations(x["relations"], **shared(x, "boxes", "labels", "width", "height"))
        for x in truth["images"]
    ]
    return graphs, [prediction(image) for image in predicted["images"]], predicted["mode"]


@each_case
def test_in_python(folder, tmp_path):
    truth, predictions, mode = load(folder)
    write_jsonl(tmp_path / "truth.jsonl", truth)
    result = evaluate(open_dataset(tmp_path / "truth.jsonl"), predictions, mode=mode)
    assert result["metrics"] == pytest.approx(expected_recalls(folder), abs=1e-9, rel=0)


@each_case
@pytest.mark.parametrize(
    "write, names",
    [(write_jsonl, ("gt.jsonl.gz", "p.jsonl")), (write_tsv, ("gt.yaml", "p.tsv"))],
    ids=["jsonl", "tsv"],
)
def test_through_files_and_the_command(folder, write, names, tmp_path, capsys):
    *graphs, mode = load(folder)
    paths = [str(tmp_path / name) for name in names]
    for path, content in zip(paths, graphs):
        write(path, content)
    assert main(["evaluate", *paths, "--mode", mode, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["protocol"], result["mode"]) == ("sg-benchmark-vg", mode)
    assert result["metrics"] == pytest.approx(expected_recalls(folder), abs=1e-9, rel=0)
