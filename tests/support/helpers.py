"""What several test modules share."""

import json
import os
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from sgg_d2 import SceneGraph

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = Path(os.environ.get("SGG_D2_FIXTURES") or ROOT / "tests/fixtures")
TSV_SAMPLE = ROOT / "tests/fixtures/tsv-sample"


def real_data(name):
    path = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")) / name
    if not path.exists():
        pytest.skip(f"needs the real data {name} under $DETECTRON2_DATASETS")
    return path


def save_example_files(page, folder):
    """Save each Python block of a page of docs/ that starts with "# NAME.py" under that name."""
    text = (ROOT / "docs" / page).read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", text, re.S):
        (folder / name).write_text(code)


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


def assert_same_graph(a, b, ignore=("image_loader",)):
    for field in fields(SceneGraph):
        x, y = getattr(a, field.name), getattr(b, field.name)
        if field.name in ignore:
            continue
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            np.testing.assert_array_equal(x, y, err_msg=field.name, strict=True)
        elif isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
            # A file cannot tell "no rows" from "no such field".
            assert len(y if x is None else x) == 0, field.name
        else:
            assert x == y, field.name
