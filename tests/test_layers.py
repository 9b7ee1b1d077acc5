"""The core must work where torch and Detectron2 are not installed."""

import os
import subprocess
import sys

from helpers import ROOT, TSV_SAMPLE

MODEL_LAYER = {
    "config",
    "structures",
    "data",
    "modeling",
    "evaluation",
    "engine",
    "model_zoo",
    "checkpoint",
    "inference",
    "export",
}
COMMANDS = [
    "demo",
    "train",
    "train-default",
    "predict",
    "detect",
    "extract",
    "export",
    "import-checkpoint",
]
MODEL_COMMANDS = {f"cli.{name.replace('-', '_')}" for name in COMMANDS}
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, detectron2=None, fvcore=None)\n"


def python(code):
    command = [sys.executable, "-c", WITHOUT_TORCH + code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_every_core_module_imports_without_torch():
    package = ROOT / "sgg_d2"
    names = [".".join(p.relative_to(package).with_suffix("").parts) for p in package.rglob("*.py")]
    core = [n for n in names if n.split(".")[0] not in MODEL_LAYER and n not in MODEL_COMMANDS]
    assert "metrics.scorer" in core
    result = python("\n".join(f"import sgg_d2.{name.removesuffix('.__init__')}" for name in core))
    assert result.returncode == 0, result.stderr


def test_a_closed_pipe_is_no_error_message():
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "sgg_d2", "check", "--json", ROOT / "tests/stored/features_v1"]
    run = subprocess.run([*line, "--no-images"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (run.returncode, run.stderr) == (141, b"")


def test_commands_without_torch():
    def command(*arguments):
        return python(f"from sgg_d2.cli import main; sys.exit(main({list(map(str, arguments))}))")

    scored = command("evaluate", TSV_SAMPLE / "train.yaml", TSV_SAMPLE / "predictions.tsv")
    assert scored.returncode == 0 and "R@20" in scored.stdout
    for name in COMMANDS:
        refused = command(name)
        assert refused.returncode == 1 and refused.stderr.count("\n") == 1
        assert "conda install -c conda-forge detectron2" in refused.stderr
