"""Models and files from Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError

NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False}


def download(repo_id: str, name: str, instead: str, **options: Any) -> Path:
    """A file of a repo, in Hugging Face's cache. A failure ends in what to do `instead`."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(f"to download {repo_id}, run: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(repo_id, name, **options))
    except Exception as error:  # its failures span several HTTP libraries
        raise InputError(
            f"cannot download {repo_id}: huggingface.co gave no {name} ({type(error).__name__}), "
            f"and there is no such folder; check the name and the connection, or {instead}"
        ) from None


@contextmanager
def from_hugging_face(name: str, kind: str, instead: str) -> Iterator[Any]:
    """Yields the library. A failure becomes one line, which ends in what to do `instead`."""
    try:
        import transformers
    except ImportError:
        raise InputError(f'to run {name}, run: pip install "sgg_d2[detectors]"') from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # its failures span several libraries
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"cannot load {name} as a Hugging Face {kind} ({cause}); check the name and the "
            f"connection to huggingface.co, or {instead}"
        ) from None
