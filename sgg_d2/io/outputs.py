"""Find the predictions in a folder that one of our commands wrote."""

from collections import defaultdict
from pathlib import Path

from ..graph.scene_graph import MODES
from ..utils.errors import InputError

PICTURES = "pictures"  # the folder of `predict`'s visualizations
PREDICTIONS = "predictions.jsonl"
# Where that file is, if the user names the folder of `predict` or of a mode, of a training run, of
# a test set, or of all test sets.
_SUBFOLDERS = ("", "inference/*/*/", "*/", "*/*/")
_SIGNS_OF_A_RUN = (".run-files", "inference", "last_checkpoint")


def is_output_folder(folder: Path) -> bool:
    """Return whether a folder is that of a training run, or has predictions right in it."""
    return any((folder / name).exists() for name in (PREDICTIONS, *_SIGNS_OF_A_RUN))


def predictions_by_test(folder: Path) -> dict[Path, list[Path]]:
    """Return the folder of each test in `folder`, with its files in the order of MODES."""
    for subfolders in _SUBFOLDERS:
        tests = defaultdict(list)
        for file in sorted(folder.glob(subfolders + PREDICTIONS), key=_test_and_mode):
            tests[_test_and_mode(file)[0]].append(file)
        if tests:
            return dict(tests)
    if is_output_folder(folder):
        raise InputError(f"{folder}: this run has no predictions yet")
    return {}


def _test_and_mode(file: Path) -> tuple[Path, int]:
    mode = file.parent.name
    return (file.parent.parent, MODES.index(mode)) if mode in MODES else (file.parent, 0)


def run_folder_of(path: Path) -> Path:
    """Return the folder of the training run that a path of predictions lies in, or else `path`."""
    # A run keeps its predictions in RUN/inference/TEST_SET/MODE/.
    return next((x.parent for x in (path, *path.parents)[:4] if x.name == "inference"), path)
