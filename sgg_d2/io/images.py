"""List the images that a command is given as files, folders, patterns, videos or datasets."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ..graph.dataset import SceneGraphDataset
from ..utils.errors import InputError, abbreviate
from ..utils.files import digest, plain_suffix, separate_split
from ..utils.images import AS_STORED, IMAGE_SUFFIXES, decode_with_orientation, read_image_bytes
from ..utils.outputs import EARLIER
from ..utils.video import VIDEO_SUFFIXES, Video
from .builtin import BUILTIN_DATASETS
from .formats.base import ReadOptions
from .formats.tsv import TsvFile
from .joining import ImageName
from .open import SUFFIXES, open_as_stored
from .outputs import PICTURES, PREDICTIONS

logger = logging.getLogger(__name__)

_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# In a file name, Python represents each byte that is not valid UTF-8 by a lone surrogate.
_SURROGATES = "\ud800-\udfff"


@dataclass
class InputImage:
    """One input image, which is read only when it is needed.

    Attributes:
        place: The name by which messages refer to the image.
        read: Returns the bytes of the image's file. A frame gives its video's digest.
        size: The width and height that a dataset states for the image, if any.
        path: The image's file. It is None if there is none, or if its name is not valid UTF-8,
            which the output files could not hold.
        video, time: For a frame, its video's file as for `path`, and its time in seconds.
        frame: For a frame from `InputImages.load`, its pixels or the reason why it has none.
    """

    place: str
    read: Callable[[], bytes]
    size: tuple[int, int] | None = None
    path: str | None = None
    video: str | None = None
    time: float | None = None
    frame: np.ndarray | InputError | None = None

    def decode(self) -> tuple[np.ndarray, int]:
        """Return the stored pixels, as (H, W, 3) uint8 RGB, and the EXIF orientation."""
        if self.frame is None:
            return decode_with_orientation(self.read(), self.place)
        if isinstance(self.frame, InputError):
            raise self.frame
        return self.frame, AS_STORED

    def digest(self) -> str:
        """Return a digest of the image's content, or "" if that cannot be read."""
        try:
            return digest([self.read()])
        except InputError:
            return ""


@dataclass(slots=True)
class _Entry:
    image_id: str
    # An image file's path, or what holds the image, or why the rest of a video is missing.
    source: str | TsvFile | Video | SceneGraphDataset | InputError
    row: int = 0


class InputImages:
    """The images of several sources, each once and in the order given.

    A folder's images and videos are sorted by path. A file's id is its name without the extension.
    For a file that is found in a folder, the id starts with the subfolders. A frame's id is the
    video's id and the frame's number, as in "clip/000120".

    Args:
        sources: Image files, folders, glob patterns, videos, datasets, or TSVs of base64 images.
        skipped: Subfolders that are not searched, such as the command's own output.
        every: Of a video, take every so many frames, starting with the first.

    Attributes:
        ids: The id of each image.
        videos: Each video by its name, with the indices of its frames among the images.
    """

    def __init__(
        self, sources: Sequence[Path], skipped: Sequence[Path] = (), every: int = 1
    ) -> None:
        skipped_folders = frozenset(path.resolve() for path in skipped)
        entries = [entry for path in sources for entry in _list_source(path, skipped_folders)]
        self._entries: list[_Entry] = []
        self.videos: dict[str, tuple[Video, range]] = {}
        self._open_video: Video | None = None
        for entry in _deduplicate_files(entries):
            if not _is_video(entry):
                self._entries.append(entry)
                continue
            try:
                self._add_video(entry.image_id, Video(Path(str(entry.source)), every))
            except InputError as error:
                if len(entries) == 1:
                    raise
                self._entries.append(_Entry(f"{entry.image_id}/{0:06d}", error))
        self.ids = [entry.image_id for entry in self._entries]
        repeated = [repr(image_id) for image_id, count in Counter(self.ids).items() if count > 1]
        if repeated:
            raise InputError(
                f"{abbreviate(sources)}: several images have the id {abbreviate(repeated)}; "
                "run the command on each source separately"
            )

    def _add_video(self, name: str, video: Video) -> None:
        self.videos[name] = video, range(len(self), len(self) + len(video.chosen))
        self._entries += [_Entry(f"{name}/{number:06d}", video, number) for number in video.chosen]
        if video.cut_short:  # the first frame that is missing counts as an unreadable image
            missing = f"{name}/{len(video.times):06d}"
            self._entries.append(_Entry(missing, InputError(video.cut_short)))

    @cached_property
    def names(self) -> list[ImageName]:
        """The id and path of each image, for matching it to a row in a file of boxes."""
        return [ImageName(image_id, self[index].path) for index, image_id in enumerate(self.ids)]

    def source_files(self) -> Iterator[Path]:
        """Yield the files that the images come from, which a command must not overwrite."""
        for source in {id(entry.source): entry.source for entry in self._entries}.values():
            if isinstance(source, SceneGraphDataset):
                yield from source.source_files()
            elif isinstance(source, (TsvFile, Video)):
                yield source.path
        yield from (Path(name.path) for name in self.names if name.path)

    def load(self, index: int) -> InputImage:
        """Return an image that any thread can decode. Call this in order, as it reads videos."""
        image = self[index]
        entry = self._entries[index]
        if isinstance(entry.source, Video):
            if self._open_video and self._open_video is not entry.source:
                self._open_video.close()
            self._open_video = entry.source
            try:
                image.frame = entry.source.pixels(entry.row)
            except InputError as error:
                image.frame = error
        return image

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> InputImage:
        source = self._entries[index].source
        row = self._entries[index].row
        if isinstance(source, str):
            return InputImage(source, partial(read_image_bytes, source), path=_storable(source))
        if isinstance(source, TsvFile):
            return InputImage(source.place(row), partial(source.image_bytes, row))
        if isinstance(source, Video):
            video, time = _storable(str(source.path)), source.times[row]
            return InputImage(source.place(row), source.digest.encode, video=video, time=time)
        if isinstance(source, InputError):
            return InputImage(str(source), bytes, frame=source)
        graph = source[row]
        place = graph.image_path or source.place(row)
        return InputImage(place, graph.image_bytes, graph.size, graph.image_path)


def _storable(path: str) -> str | None:
    return None if re.search(f"[{_SURROGATES}]", path) else path


def _escape_id(name: str) -> str:
    """Percent-encode the characters that a TSV's key cannot hold, such as a leading space."""
    unsafe = f"^\\s|\\s$|[\t\r\n{_SURROGATES}]"
    return re.sub(unsafe, lambda match: quote(os.fsencode(match[0])), name)


def _is_video(entry: _Entry) -> bool:
    source = entry.source
    return isinstance(source, str) and os.path.splitext(source)[1].lower() in VIDEO_SUFFIXES


def _list_source(path: Path, skipped: frozenset[Path]) -> list[_Entry]:
    file, _ = separate_split(path)
    is_builtin = str(path) in BUILTIN_DATASETS and not path.exists()
    if not (is_builtin or file.exists()):
        return [entry for image in _expand_pattern(path) for entry in _list_source(image, skipped)]
    if path.is_dir():
        entries = [
            _Entry(_escape_id(image.relative_to(path).with_suffix("").as_posix()), str(image))
            for image in _walk_images(path, skipped)
        ]
    elif plain_suffix(path) == ".tsv":
        table = TsvFile(path)
        entries = [_Entry(table.key(row), table, row) for row in range(len(table))]
        if entries and table.starts_with_json():
            raise InputError(f"{path}: its last column is JSON, and not an image in base64")
    elif is_builtin or plain_suffix(file) in SUFFIXES:
        dataset = open_as_stored(path, ReadOptions(any_names=True))
        entries = [_Entry(image_id, dataset, row) for image_id, row in dataset.positions.items()]
        if entries and not any(graph.image_path or graph.image_loader for graph in dataset):
            raise InputError(f"{path}: it has labels but no images")
    else:
        entries = [_Entry(_escape_id(path.stem), str(path))]
    if not entries:
        raise InputError(f"{path}: there is no image in it")
    return entries


def _expand_pattern(pattern: Path) -> list[Path]:
    """Return the images and videos that match a glob pattern that the shell did not expand."""
    matches = map(Path, sorted(glob.glob(os.path.expanduser(pattern), recursive=True)))
    images = [path for path in matches if path.suffix.lower() in _MEDIA_SUFFIXES and path.is_file()]
    if not images:
        has_wildcard = re.search("[*?]", str(pattern))
        cause = "no image matches" if has_wildcard else "there is no such file or folder"
        raise InputError(f"{pattern}: {cause}")
    return images


def _walk_images(folder: Path, skipped: frozenset[Path]) -> Iterator[Path]:
    """Yield the images and videos under `folder`, except hidden ones such as macOS's ._ files."""
    # Links are followed, so a link back to an enclosing folder must be skipped.
    skipped |= {folder.resolve()}
    if (folder / PREDICTIONS).exists():  # what `predict` has drawn is no input
        skipped |= {folder.resolve() / name for name in (PICTURES, EARLIER)}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith("."):
            continue
        if path.is_dir():
            if path.resolve() not in skipped:
                yield from _walk_images(path, skipped)
        elif path.suffix.lower() in _MEDIA_SUFFIXES:
            yield path


def _deduplicate_files(entries: list[_Entry]) -> list[_Entry]:
    """List each file once, and use the paths as ids where different files have the same id."""
    distinct: dict[object, _Entry] = {}
    for index, entry in enumerate(entries):
        key = os.path.abspath(entry.source) if isinstance(entry.source, str) else index
        distinct.setdefault(key, entry)
    # A video may share its name with an image, as a phone's live photos do.
    id_counts = Counter((entry.image_id, _is_video(entry)) for entry in distinct.values())
    clashing = []
    for entry in distinct.values():
        if id_counts[entry.image_id, _is_video(entry)] > 1 and isinstance(entry.source, str):
            entry.image_id = _escape_id(entry.source)
            clashing.append(entry.source)
    if clashing:
        logger.warning(
            "These files have the same name as another image, so their paths are used as ids: "
            f"{abbreviate(clashing)}"
        )
    return list(distinct.values())
