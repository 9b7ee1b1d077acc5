"""Reading a file of weights without running code from it. docs/training.md gives our format."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.utils.file_io import PathManager
from safetensors.torch import load_file

from ..utils.arrays import floats
from ..utils.errors import InputError, brief, check_version, located
from ..utils.files import file_digest, read_json, read_text
from ..vocabulary import Vocabulary
from . import bundle

VERSION = 1
METADATA_KEY = "sgg_d2"

# All that the .pkl files of Detectron2's model zoo need.
_PLAIN_DATA = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        current = module.replace("numpy.core.", "numpy._core.")
        if (current, name) not in _PLAIN_DATA:
            raise InputError(f"refused, because loading it would run {module}.{name}")
        return super().find_class(current if hasattr(np, "_core") else module, name)


def _read_pkl(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = _ArraysOnly(file, encoding="latin1").load()
    if "model" in data:
        return data
    blobs = {k: v for k, v in data.get("blobs", data).items() if not k.endswith("_momentum")}
    return {"model": blobs, "__author__": "Caffe2", "matching_heuristics": True}


def _read(path: str) -> Any:
    if path.endswith(".safetensors"):
        return load_file(path)
    if path.endswith(".pkl"):
        return _read_pkl(path)
    with open(path, "rb") as file:
        if file.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(path):
            raise InputError("cannot read the weights: the file is cut short; get it again")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")  # then it loads or fails
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            "refused: it is damaged, or holds more than tensors and plain values, and loading "
            "those could run code"
        ) from None


def read_checkpoint(path: str) -> dict[str, Any]:
    """A .pth, .safetensors or .pkl file, or a bundle, as a dict with tensors under "model"."""
    if (folder := Path(path)).is_dir():
        about = {
            "vocabulary": bundle.read_bundle_names(folder).to_dict(),
            "config": read_text(folder / bundle.CONFIG),
            "predicate_counts": read_json(folder / bundle.NAMES).get("predicate_counts"),
        }
        return {**read_checkpoint(str(folder / bundle.WEIGHTS)), METADATA_KEY: about}
    with located(path):
        try:
            content = _read(PathManager.get_local_path(path))
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError("there is no such file of weights") from None
        except Exception as error:  # a damaged file can fail in any way
            cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise InputError(f"cannot read the weights: {cause}") from None
        checkpoint = content if isinstance(content, dict) and "model" in content else None
        checkpoint = checkpoint or {"model": content}
        checkpoint["model"] = _tensors(checkpoint["model"])
        version = checkpoint.get(METADATA_KEY, {}).get("version", VERSION)
        check_version("checkpoint", version, VERSION)
        return checkpoint


def _tensors(state: Any) -> dict[str, torch.Tensor]:
    if not isinstance(state, dict):
        raise InputError(f"expected tensors by name, not {type(state).__name__}")
    for key, value in state.items():
        if not isinstance(key, str) or not isinstance(value, (torch.Tensor, np.ndarray)):
            raise InputError(f"expected tensors by name, but {brief(key)} is not one")
    prefix = "module." if all(key.startswith("module.") for key in state) else ""
    return {
        key.removeprefix(prefix): torch.tensor(value) if isinstance(value, np.ndarray) else value
        for key, value in state.items()
    }


def stored_vocabulary(checkpoint: dict[str, Any]) -> Vocabulary:
    """The names that a checkpoint of ours carries. Those of other checkpoints are empty."""
    return Vocabulary.from_dict(checkpoint.get(METADATA_KEY, {}).get("vocabulary", {}))


def stored_predicate_counts(checkpoint: dict[str, Any]) -> list[int] | None:
    """How often the training set had each predicate, if the checkpoint says."""
    counts = checkpoint.get(METADATA_KEY, {}).get("predicate_counts")
    if counts is not None:
        floats("predicate_counts", counts, (len(stored_vocabulary(checkpoint).predicates),))
    return counts


def stored_origins(checkpoint: dict[str, Any]) -> list[str] | None:
    """The `weights_digest` of each file that its run started or went on from, if it says."""
    return checkpoint.get(METADATA_KEY, {}).get("started_from")


def weights_digest(path: str) -> str:
    return file_digest(Path(path, bundle.WEIGHTS) if Path(path).is_dir() else path)


def stored_config(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The config that a checkpoint of ours was trained with, as plain values. Else empty."""
    return yaml.safe_load(checkpoint.get(METADATA_KEY, {}).get("config", "{}"))
