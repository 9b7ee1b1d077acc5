"""Bundles from a Hugging Face repo."""

import re
from pathlib import Path

from ..errors import InputError
from . import bundle

_FILES = bundle.NAMES, bundle.CONFIG, bundle.WEIGHTS
_SUFFIXES = (".pth", ".pkl", ".safetensors", ".yaml")


def is_repo_id(name: str) -> bool:
    """ "owner/name", unless it is a path, or looks like a mistyped one."""
    shaped = re.fullmatch(r"[A-Za-z0-9][\w.-]*/[\w.-]+", name) and not name.endswith(_SUFFIXES)
    return bool(shaped) and not Path(name).exists()


def download_bundle(repo_id: str) -> Path:
    """The folder in Hugging Face's cache. Only a bundle's own files are fetched."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(f"to download {repo_id}, run: pip install huggingface_hub") from None
    try:
        # The smallest first: it tells a repo that is no bundle, and fixes the others' revision.
        folder = Path(hf_hub_download(repo_id, bundle.NAMES)).parent
        bundle.read_bundle_names(folder)
        for name in _FILES[1:]:
            hf_hub_download(repo_id, name, revision=folder.name)
    except InputError:
        raise
    except Exception as error:  # its failures span several HTTP libraries
        raise InputError(
            f"{repo_id}: there is no such folder, and no model bundle of that name could be "
            f"downloaded from huggingface.co ({type(error).__name__}); check the name and the "
            f"connection, or give a folder that holds {', '.join(_FILES)}"
        ) from None
    return folder
