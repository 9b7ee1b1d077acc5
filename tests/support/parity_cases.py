"""Finding the reference's cases, and generating the weights that they describe."""

import json
import zlib

import numpy as np
import torch
from helpers import FIXTURES


def cases(group, wanted):
    """The folders under `group` whose manifest's config passes `wanted`."""
    manifests = sorted((FIXTURES / group).glob("*/manifest.json"))
    return [path.parent for path in manifests if wanted(json.loads(path.read_text())["config"])]


def load_case(folder):
    with np.load(folder / "case.npz") as arrays:
        tensors = {name: torch.from_numpy(arrays[name]) for name in arrays}
    return json.loads((folder / "manifest.json").read_text()), tensors


def generate_tensor(key, entry):
    if "values" in entry:
        return torch.tensor(entry["values"]).view(entry["shape"])
    x = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(entry["shape"])
    x = np.abs(x) if key.endswith("running_var") else x
    scale, offset = np.float32(entry["scale"]), np.float32(entry["offset"])
    return torch.as_tensor(x.astype(np.float32) * scale + offset)


def generate_tensors(entries):
    own = {key: generate_tensor(key, x) for key, x in entries.items() if "same_as" not in x}
    return {key: own[x.get("same_as", key)] for key, x in entries.items()}


def write_label_map(path, objects, attributes=0, predicates=0):
    """With the names object1, object2 and so on."""
    counts = {"label": objects, "attribute": attributes, "predicate": predicates}
    content = {
        f"{key}_to_idx": {f"{key.replace('label', 'object')}{i}": i for i in range(1, n + 1)}
        for key, n in counts.items()
    }
    path.write_text(json.dumps(content))
    return path


def assert_close(actual, expected, atol=2e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0, check_dtype=False)
