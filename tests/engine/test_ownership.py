"""A run deletes only what a run wrote, and reads only weights that are whole."""

import shutil
import zipfile

import pytest
import torch
import yaml
from helpers import ROOT
from processes import contents
from tiny_models import BLIND, CONFIG, on_data, overrides

from sgg_d2 import InputError
from sgg_d2.checkpoint.load import saved_config
from sgg_d2.cli import main
from sgg_d2.saved import read_model

RESULT = "inference/test/predcls/predictions.jsonl"
STAY = ("config.yaml", "metrics.json", "model_2023_best.pth", "inference/serve.py")
IN_THE_WAY = ("model_final.pth", "model_0000009.pth", "last_checkpoint", RESULT)


@pytest.fixture
def train(shapes):
    def run(out, *flags, config=CONFIG, steps=2, **more):
        steps = {"SOLVER.MAX_ITER": steps, "SOLVER.WARMUP_ITERS": 1}
        settings = overrides(BLIND, on_data(shapes, out), steps, more)
        return main(["train", "--config-file", str(config), *flags, *map(str, settings)])

    return run


def test_overwrite_loses_no_file_of_the_user(train, tmp_path):
    for name in (*STAY, *IN_THE_WAY):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        assert train(tmp_path, "--overwrite") == 0
    mine = {name for name, content in contents(tmp_path).items() if content == b"mine"}
    assert mine == {*STAY, *(f"earlier/1/{name}" for name in IN_THE_WAY)}
    assert not (tmp_path / "earlier/2").exists()
    assert train(tmp_path, "--resume", config=tmp_path / "run-config.yaml", steps=3) == 0


def test_a_folder_without_a_record_resumes_and_is_overwritten(train, tmp_path):
    assert train(tmp_path) == 0
    (tmp_path / ".run-files").unlink()
    checkpoint = torch.load(tmp_path / "model_final.pth")
    for key in ("order", "random"):
        del checkpoint["trainer"]["_trainer"][key]
    torch.save(checkpoint, tmp_path / "model_final.pth")
    (tmp_path / "inference/serve.py").write_text("mine")
    assert train(tmp_path, "--resume", "--overwrite", steps=4) == 0
    assert read_model(tmp_path).checkpoint["iteration"] == 3
    (tmp_path / ".run-files").unlink()
    assert train(tmp_path, "--overwrite") == 0
    assert not (tmp_path / "earlier").exists() and not (tmp_path / "run-config.yaml").exists()
    assert (tmp_path / "inference/serve.py").read_text() == "mine"


def test_a_config_that_the_user_has_edited_is_theirs(train, tmp_path):
    assert train(tmp_path) == 0
    config = tmp_path / "config.yaml"
    edited = f"# my notes\n{config.read_text()}"
    config.write_text(edited)
    for flag in ("--resume", "--overwrite"):
        assert train(tmp_path, flag, config=config) == 0
        assert config.read_text() == edited


def test_a_result_that_is_an_input_is_not_replaced(train, tmp_path, capsys):
    assert train(tmp_path) == 0
    before = (tmp_path / RESULT).read_bytes()
    given = {
        "DATASETS.DETECTION_FILES_TEST": str(tmp_path / RESULT),
        "TEST.RELATION_MODES": "sgdet",
    }
    assert train(tmp_path, "--overwrite", **given) == 1
    assert "predictions.jsonl is part of the input" in capsys.readouterr().err
    assert (tmp_path / RESULT).read_bytes() == before


def test_damaged_and_non_finite_weights_are_refused(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save({"model": {"weight": torch.ones(1000)}}, path)
    assert read_model(path).tensors["weight"].sum() == 1000
    with zipfile.ZipFile(path) as archive:
        start = max(archive.infolist(), key=lambda entry: entry.file_size).header_offset
    content = bytearray(path.read_bytes())
    content[start + 500 : start + 600] = bytes(100)
    (tmp_path / "hole.pth").write_bytes(content)
    with pytest.raises(InputError, match=r"hole.pth: .* damaged \(Bad CRC"):
        len(read_model(tmp_path / "hole.pth").tensors)
    torch.save({"model": {"weight": torch.tensor([1, torch.inf])}}, path)
    with pytest.raises(InputError, match="'weight' are not finite"):
        len(read_model(path).tensors)


@pytest.mark.parametrize("key", ["FC_DIM", "POOLER_RESOLUTION", "IMP.STEPS", "MOTIFS.EDGE_LAYERS"])
def test_an_absurd_size_in_a_bundle_is_refused(key, tmp_path):
    bundle = shutil.copytree(ROOT / "tests/stored/bundle_v1", tmp_path / "bundle")
    config = yaml.safe_load((bundle / "config.yaml").read_text())
    *parent, name = key.split(".")
    head = config["MODEL"]["ROI_RELATION_HEAD"]
    (head[parent[0]] if parent else head)[name] = 2**30
    (bundle / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=f"config.yaml: .*{key} is 1,073,741,824, and the limit"):
        saved_config(read_model(bundle))
