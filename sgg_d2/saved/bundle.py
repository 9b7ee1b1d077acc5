"""Model bundles: folders that hold all that a model needs. docs/bundles.md gives the format."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from detectron2.config import CfgNode
from safetensors.torch import save_file
from torch import Tensor

from ..utils.errors import InputError, check_version, located
from ..utils.files import read_json, write_json
from ..utils.hub import download
from ..vocabulary import Vocabulary
from . import bundle

FORMAT = "sgg_d2.bundle"
VERSION = 1
CONFIG, NAMES, WEIGHTS, CARD = "config.yaml", "vocabulary.json", "model.safetensors", "README.md"

# Detectron2 0.6 refuses a config that has these keys of later versions.
_NOT_IN_EVERY_DETECTRON2 = (
    "FLOAT32_PRECISION",
    "DATALOADER.REPEAT_SQRT",
    *(f"SOLVER.{key}" for key in ("BASE_LR_END", "NUM_DECAYS", "RESCALE_INTERVAL")),
    *(
        f"MODEL.ROI_BOX_HEAD.{key}"
        for key in (
            *("USE_FED_LOSS", "USE_SIGMOID_CE"),
            *("FED_LOSS_FREQ_WEIGHT_POWER", "FED_LOSS_NUM_CLASSES"),
        )
    ),
)
# Places on the machine that made the bundle.
_EMPTIED = (
    *(f"DATASETS.{a}{b}" for a in ("", "DETECTION_FILES_") for b in ("TRAIN", "TEST")),
    *("MODEL.WEIGHTS", "MODEL.RELATION_BACKBONE.WEIGHTS", "MODEL.ROI_RELATION_HEAD.PRIOR_FILE"),
    *("MODEL.ROI_RELATION_HEAD.MOTIFS.WORD_VECTORS", "DATASETS.CLASS_ALIASES"),
)


def is_bundle(path: Path) -> bool:
    return (path / NAMES).is_file()


def read_bundle_names(folder: Path) -> Vocabulary:
    """Checks the bundle's version too."""
    if not is_bundle(folder):
        raise InputError(f"{folder}: this is not a model bundle, which has a {NAMES}")
    content = read_json(folder / NAMES)
    with located(folder / NAMES):
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise InputError(f'its "format" is not {FORMAT!r}')
        check_version("bundle", content.get("version"), VERSION)
        return Vocabulary.from_dict(content)


def check_bundle_target(folder: Path, overwrite: bool) -> None:
    """Only an earlier bundle is ever replaced, and only if asked."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not is_bundle(folder) or {x.name for x in folder.iterdir()} - {CONFIG, NAMES, WEIGHTS, CARD}:
        raise InputError(f"{folder} exists and holds more than a model bundle; choose another")
    if not overwrite:
        raise InputError(f"{folder} is a model bundle already; add --overwrite to replace it")


def write_bundle(
    folder: Path,
    cfg: CfgNode,
    vocabulary: Vocabulary,
    state: Mapping[str, Tensor],
    card: str,
    overwrite: bool = False,
    predicate_counts: Sequence[int] | None = None,
) -> None:
    """The folder appears whole or not at all."""
    check_bundle_target(folder, overwrite)
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        (partial / CONFIG).write_text(_portable(cfg).dump(), "utf-8")
        (partial / CARD).write_text(card, "utf-8")
        names = {"format": FORMAT, "version": VERSION, **vocabulary.to_dict()}
        counts = {"predicate_counts": predicate_counts} if predicate_counts else {}
        write_json(partial / NAMES, names | counts)
        _write_tensors(partial / WEIGHTS, state)
        shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # safetensors may keep it private
        old = partial.with_suffix(".old")
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        error.filename = str(folder)
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_tensors(path: Path, state: Mapping[str, Tensor]) -> None:
    # safetensors refuses tensors that share memory, as slices and tied weights do.
    own = {
        key: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, x in state.items()
    }
    try:
        save_file(own, path)
    except Exception as error:  # safetensors' own error has no useful base class
        raise OSError(None, f"cannot write the weights: {error}") from None
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _portable(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    for key in (*_EMPTIED, *_NOT_IN_EVERY_DETECTRON2, "MODEL.DEVICE", "OUTPUT_DIR"):
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        if key in _EMPTIED:
            node[name] = node[name][:0]
        else:
            node.pop(name, None)
    return cfg


_FILES = bundle.NAMES, bundle.CONFIG, bundle.WEIGHTS
_SUFFIXES = (".pth", ".pkl", ".safetensors", ".yaml")


def is_repo_id(name: str) -> bool:
    """ "owner/name", unless it is a path, or looks like a mistyped one."""
    shaped = re.fullmatch(r"[A-Za-z0-9][\w.-]*/[\w.-]+", name) and not name.endswith(_SUFFIXES)
    return bool(shaped) and not Path(name).exists()


def download_bundle(repo_id: str) -> Path:
    """The folder in Hugging Face's cache. Only a bundle's own files are fetched."""
    instead = f"give a folder that holds a model bundle: {', '.join(_FILES)}"
    # The smallest first: it tells a repo that is no bundle, and fixes the others' revision.
    folder = download(repo_id, bundle.NAMES, instead).parent
    bundle.read_bundle_names(folder)
    for name in _FILES[1:]:
        download(repo_id, name, instead, revision=folder.name)
    return folder
