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
printf '#!/bin/sh\\necho pip >> calls\\n' > .conda/bin/python
/bin/chmod +x .conda/bin/python
"""
CPU, CUDA = "environment.yml", "environment-cuda.yml"


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def build(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for name in (CPU, CUDA, "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    program(tmp_path / "micromamba", MICROMAMBA)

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
    assert build() == (0, [CUDA, "pip"]) and "only the CPU" not in capfd.readouterr().err

    shutil.rmtree(tmp_path / ".conda")
    (tmp_path / f"fail-{CUDA}").touch()
    assert build() == (0, [CUDA, CPU, "pip"]) and "only the CPU" in capfd.readouterr().err
    assert build() == (0, [])


def test_both_environments_are_read_as_yaml_does_and_have_the_same_packages():
    names = []
    for file in (CPU, CUDA):
        code = f"from build_env import *; print([listed(ROOT / {file!r}, x) for x in sys.argv[1:]])"
        line = [sys.executable, "-c", code, "channels", "dependencies"]
        found = yaml.safe_load(subprocess.check_output(line, cwd=ROOT / "tools"))
        spec = yaml.safe_load((ROOT / file).read_text())
        assert found == [spec["channels"], spec["dependencies"]]
        names.append([entry.split()[0] for entry in found[1]])
    assert names[0] == names[1]
