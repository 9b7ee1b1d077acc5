"""Loading models of the transformers library, by name or from a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import InputError

SAFELY: dict[str, Any] = {"trust_remote_code": False}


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
