"""The set-up script, with a stand-in for micromamba."""

import shutil
import subprocess
import sys

import yaml
from helpers import ROOT

# Makes the prefix, with a "python" that records its calls. Fails halfway if told to.
MICROMAMBA = """#!/bin/sh
echo create >> calls
/bin/mkdir .conda .conda/bin || exit 1
[ -e fail ] && exit 1
printf '#!/bin/sh\\necho pip >> calls\\n' > .conda/bin/python
/bin/chmod +x .conda/bin/python
"""


def test_an_interrupted_set_up_is_finished_and_a_finished_one_is_left(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for name in ("environment.yml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "micromamba").write_text(MICROMAMBA)
    (tmp_path / "micromamba").chmod(0o755)

    def build():
        (tmp_path / "calls").write_text("")
        command = [sys.executable, "tools/build_env.py"]
        result = subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, text=True)
        return result.returncode, (tmp_path / "calls").read_text().split()

    (tmp_path / "fail").touch()
    assert build() == (1, ["create"])
    (tmp_path / "fail").unlink()
    assert build() == (0, ["create", "pip"])
    assert build() == (0, [])
    (tmp_path / "environment.yml").write_text("dependencies:\n  - python\n")
    assert build() == (0, ["create", "pip"])


def test_it_reads_environment_yml_as_yaml_does():
    code = "import build_env as b; print([b.listed('channels'), b.listed('dependencies')])"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "tools")
    spec = yaml.safe_load((ROOT / "environment.yml").read_text())
    assert yaml.safe_load(found) == [spec["channels"], spec["dependencies"]]
