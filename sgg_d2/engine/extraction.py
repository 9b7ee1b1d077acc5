"""Extracting features from many images into files."""

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..errors import InputError, StaleIndexError, located
from ..formats.extracted import FeatureFiles
from ..formats.extracted_writer import FeatureWriter
from ..formats.given_boxes import GivenBoxes
from ..formats.photos import Photo, Photos
from ..graph import SceneGraph
from ..images import check_size, decode_image
from ..model_zoo import bundle
from ..system import usable_cores
from .extractor import FeatureExtractor

_MOST_DECODERS = 8


@dataclass
class Report:
    """`resumed` of the `images` were done by earlier runs. `seconds` are this run's."""

    images: int
    resumed: int
    unreadable: int
    seconds: float


@dataclass
class Extraction:
    extractor: FeatureExtractor
    photos: Photos
    boxes: GivenBoxes | None = None
    keep_labels: bool = False

    def run(self, files: FeatureFiles, formats: Sequence[str], overwrite: bool = False) -> Report:
        """Go on with what an equal job left in `files`, or else start."""
        ids, names = self.photos.ids, self.extractor.vocabulary
        with ExitStack() as stack:
            writer = FeatureWriter(stack, files, formats, ids, names, self._job(), overwrite)
            resumed, start = writer.done, time.perf_counter()
            tasks = (self._task(index) for index in range(resumed, len(ids)))
            inputs = stack.enter_context(closing(_ahead(tasks)))
            # One image at a time, so that no result depends on where a run began.
            for prepared in stack.enter_context(_progress(inputs, resumed, len(ids))):
                if not isinstance(prepared, str):
                    with located(f"the model's output for image {ids[writer.done]!r}"):
                        prepared = self.extractor._graph(prepared, ids[writer.done])
                writer.add(prepared)
            unreadable = writer.finish()
        return Report(len(ids), resumed, unreadable, time.perf_counter() - start)

    def _task(self, index: int) -> Callable[[], Any]:
        given = None if self.boxes is None else self.boxes.get(self.photos.ids[index])
        return partial(self._prepare, self.photos[index], given)

    def _prepare(self, photo: Photo, given: SceneGraph | None) -> dict[str, Any] | str:
        """The model's input, or what is wrong with the image."""
        try:
            pixels = decode_image(photo.read(), photo.place, upright=photo.loose and given is None)
            size = pixels.shape[1], pixels.shape[0]
            check_size(photo.place, size, photo.size or size)
            if given is None:
                with located(photo.place):
                    return self.extractor._input(pixels)
            check_size(photo.place, size, (given.width or size[0], given.height or size[1]))
            boxes = given.boxes * (size * 2) if given.normalized else given.boxes
            named = (GivenBoxes.labels(given), given.scores) if self.keep_labels else ()
            with located(photo.place):
                return self.extractor._input(pixels, boxes, *named)
        except StaleIndexError:
            raise
        except InputError as error:
            return str(error)

    def _job(self) -> dict[str, Any]:
        cfg = self.extractor.cfg.clone()
        cfg.defrost()
        weights = Path(cfg.MODEL.WEIGHTS)
        cfg.MODEL.WEIGHTS = cfg.MODEL.DEVICE = ""  # a job may go on elsewhere
        with open(weights / bundle.WEIGHTS if weights.is_dir() else weights, "rb") as file:
            model = _digest(iter(partial(file.read, 1 << 20), b""))
        return {
            "model": model,
            "settings": _digest(node.dump().encode() for node in (cfg.MODEL, cfg.INPUT, cfg.TEST)),
            "precision": self.extractor.precision,
            "fields": list(self.extractor.fields),
            "images": _digest([ascii(self.photos.ids).encode(), self._first_image()]),
            "boxes": self.boxes and self.boxes.digest,
        }

    def _first_image(self) -> bytes:
        """Tells apart two folders whose files are numbered alike."""
        try:
            return self.photos[0].read()
        except InputError:
            return b""


def _digest(parts: Iterable[bytes]) -> str:
    digest = blake2b(digest_size=16)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _ahead(tasks: Iterable[Callable[[], Any]]) -> Generator[Any, None, None]:
    """The results in order, while threads work on the next few. Pillow lets them run at once."""
    workers = min(usable_cores(), _MOST_DECODERS)
    waiting: deque[Future] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for task in tasks:
            waiting.append(pool.submit(task))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _progress(items: Iterator[Any], done: int, total: int) -> tqdm:
    """In a log file, a line every half minute. The rate is images a second, however low."""
    pace = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30, "delay": 30}
    form = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"
    return tqdm(items, initial=done, total=total, unit=" images", bar_format=form, **pace)
