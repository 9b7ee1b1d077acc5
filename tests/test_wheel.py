"""The wheel has all that the commands need outside a checkout."""

import shutil
import subprocess
import sys
import zipfile

from helpers import ROOT, TSV_SAMPLE


def test_the_wheel_has_every_file_and_runs(tmp_path):
    source, skipped = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    for name in ("sgg_d2", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=skipped)
    wanted = {str(x.relative_to(source)) for x in source.rglob("*") if x.is_file()}
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([sys.executable, *build, source], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed := tmp_path / "installed")
        held = {x.replace("sgg_d2/configs/", "configs/") for x in wheel.namelist()}
    assert wanted == {name for name in held if ".dist-info/" not in name}

    arguments = "view", TSV_SAMPLE / "train.yaml", "--out", tmp_path / "report.html"
    subprocess.run([sys.executable, "-m", "sgg_d2", *arguments], cwd=installed, check=True)
