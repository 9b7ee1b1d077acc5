"""Load models and files from Hugging Face, and report failures in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError

NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False}


def download(repo_id: str, name: str, alternative: str, **options: Any) -> Path:
    """Download a file into Hugging Face's cache, and return its path there.

    Args:
        repo_id: The repository, such as "facebook/detr-resnet-50".
        name: The file's name in the repository.
        alternative: What the user can do if the download fails. It ends the error message.
        options: Passed to `hf_hub_download`.
    """
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(f"to download {repo_id}, run: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(repo_id, name, **options))
    except Exception as error:  # The error may come from any of several HTTP libraries.
        raise InputError(
            f"cannot download {repo_id}: it is not a local folder, and huggingface.co did not "
            f"return {name} ({type(error).__name__}); check the name and the connection, or "
            f"{alternative}"
        ) from None


@contextmanager
def from_hugging_face(name: str, kind: str, alternative: str) -> Iterator[Any]:
    """Yield the `transformers` module, and turn any error in the block into an InputError.

    Args:
        name: The model that the block loads.
        kind: What the model should be, such as "object detector".
        alternative: What the user can do if loading fails. It ends the error message.
    """
    try:
        import transformers
    except ImportError:
        raise InputError(f'to run {name}, run: pip install "sgg_d2[detectors]"') from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # The error may come from any of several libraries.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"cannot load {name} as a Hugging Face {kind} ({cause}); check the name and the "
            f"connection to huggingface.co, or {alternative}"
        ) from None
