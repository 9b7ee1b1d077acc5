"""The set-up script, with a stand-in for micromamba."""

import shutil
import subprocess
import sys

import pytest
import yaml
from helpers import ROOT

# Makes the prefix, with a "python" that records its calls. Fails halfway if told to.
MICROMAMBA = """#!/bin/sh
for last; do :; done
echo ${last##*/} >> calls
/bin/mkdir .conda .conda/bin || exit 1
[ -e fail-${last##*/} ] && exit 1
/bin/cp python .conda/bin/python
/bin/chmod +x .conda/bin/python
"""
PYTHON = """#!/bin/sh
case "$*" in *torch==*) step=torch;; *archive*) step=detectron2;; *ones*cuda*) step=gpu;;
  *) step=pip;; esac
echo $step >> calls
[ ! -e fail-$step ]
"""
CPU, CUDA = "environment.yml", "environment-cuda.yml"
GPU_STEPS = [CUDA, "torch", "detectron2", "gpu"]


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def build(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for name in (CPU, CUDA, "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    program(tmp_path / "micromamba", MICROMAMBA)
    program(tmp_path / "python", PYTHON)

    def run(**environment):
        (tmp_path / "calls").write_text("")
        command, environment["PATH"] = [sys.executable, "tools/build_env.py"], str(tmp_path)
        result = subprocess.run(command, cwd=tmp_path, env=environment, text=True)
        return result.returncode, (tmp_path / "calls").read_text().split()

    return run


def test_an_interrupted_set_up_is_finished_and_a_finished_one_is_left(build, tmp_path):
    (tmp_path / f"fail-{CPU}").touch()
    assert build() == (1, [CPU])
    (tmp_path / f"fail-{CPU}").unlink()
    assert build() == (0, [CPU, "pip"])
    assert build() == (0, [])
    (tmp_path / CPU).write_text("dependencies:\n  - python\n")
    assert build() == (0, [CPU, "pip"])


def test_with_a_driver_cuda_is_tried_once(build, tmp_path, capfd):
    program(tmp_path / "nvidia-smi", "#!/bin/sh\nexit 9")
    assert build() == (0, [CPU, "pip"])
    program(tmp_path / "nvidia-smi", "#!/bin/sh\necho GPU 0")
    assert build(CUDA="no") == (0, [])
    assert build() == (0, [*GPU_STEPS, "pip"]) and "ONLY THE CPU" not in capfd.readouterr().err


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_run_says_that_a_gpu_is_not_used(count, build, tmp_path, capfd):
    program(tmp_path / "nvidia-smi", "#!/bin/sh\necho GPU 0")
    (tmp_path / f"fail-{GPU_STEPS[count - 1]}").touch()
    assert build() == (0, [*GPU_STEPS[:count], CPU, "pip"])
    assert "ONLY THE CPU" in capfd.readouterr().err
    assert build() == (0, []) and "ONLY THE CPU" in capfd.readouterr().err


def test_both_environments_are_read_as_yaml_does_and_have_the_same_packages():
    names = []
    for file in (CPU, CUDA):
        code = f"from build_env import *; print([listed(ROOT / {file!r}, x) for x in sys.argv[1:]])"
        line = [sys.executable, "-c", code, "channels", "dependencies"]
        found = yaml.safe_load(subprocess.check_output(line, cwd=ROOT / "tools"))
        spec = yaml.safe_load((ROOT / file).read_text())
        assert found == [spec["channels"], spec["dependencies"]]
        names.append([entry.split()[0] for entry in found[1]])
    from_pip = {"detectron2", "pytorch", "torchvision", "timm"}
    assert [name for name in names[0] if name not in from_pip] == names[1]
