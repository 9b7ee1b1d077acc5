"""File formats. Readers never shift, clip, threshold or drop anything."""

from .dataset import SceneGraphDataset
from .jsonl import write_jsonl
from .opening import open_dataset, open_predictions
from .submission import write_submission
from .tsv_writer import write_tsv

__all__ = [
    "SceneGraphDataset",
    "open_dataset",
    "open_predictions",
    "write_jsonl",
    "write_submission",
    "write_tsv",
]
