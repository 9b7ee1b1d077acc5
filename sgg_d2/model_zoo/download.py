"""Bundles from a Hugging Face repo."""

import re
from pathlib import Path

from ..hub import download
from . import bundle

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
