"""Running a model over many images into files."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

from tqdm import tqdm

from ..errors import InputError, StaleIndexError, located
from ..formats.given_boxes import GivenBoxes
from ..formats.photos import Photo, Photos
from ..graph import SceneGraph
from ..images import check_size, decode_photo
from ..orientation import AS_STORED, stored_boxes
from ..system import in_threads
from .image_model import ImageModel, digest


class Writer(Protocol):
    @property
    def done(self) -> int: ...

    def add(self, result: SceneGraph | str) -> None: ...

    def finish(self) -> int: ...


@dataclass
class Report:
    """`resumed` of the `images` were done by earlier runs. `seconds` are this run's."""

    images: int
    resumed: int
    unreadable: int
    seconds: float

    def __str__(self) -> str:
        fresh = self.images - self.resumed
        notes = [f"{self.resumed} done before"] if self.resumed else []
        notes += [f"{fresh / self.seconds:.3g} images a second"] if fresh else []
        return f"{self.images} image{'' if self.images == 1 else 's'} ({'; '.join(notes)})"

    def raise_if_unreadable(self, where: str) -> None:
        if self.unreadable:
            counts = f"{self.unreadable} of {self.images} images"
            raise InputError(f"{counts} could not be read, and have no boxes; {where}")


@dataclass
class ImageJob:
    model: ImageModel
    photos: Photos
    boxes: GivenBoxes | None = None
    keep_labels: bool = False
    more: dict[str, Any] = field(default_factory=dict)  # whatever else decides the output

    def run(self, open_writer: Callable[..., Writer]) -> Report:
        """Go on with what an equal job left, or else start."""
        ids = self.photos.ids
        with ExitStack() as stack:
            about = {"image_ids": ids, "vocabulary": self.model.vocabulary, "job": self.identity}
            writer = open_writer(stack, **about)
            resumed, start = writer.done, time.perf_counter()
            tasks = (self._task(index) for index in range(resumed, len(ids)))
            inputs = stack.enter_context(closing(in_threads(tasks)))
            # One image at a time, so that no result depends on where a run began.
            for prepared in stack.enter_context(_progress(inputs, resumed, len(ids))):
                if isinstance(prepared, str):
                    writer.add(prepared)
                    continue
                with located(f"the model's output for image {ids[writer.done]!r}"):
                    graph = self.model._predict(prepared, ids[writer.done])
                graph.image_path = prepared["file_name"]
                writer.add(graph)
            unreadable = writer.finish()
        return Report(len(ids), resumed, unreadable, time.perf_counter() - start)

    def _task(self, index: int) -> Callable[[], Any]:
        given = None if self.boxes is None else self.boxes.get(self.photos.ids[index])
        return partial(self._prepare, self.photos[index], given)

    def _prepare(self, photo: Photo, given: SceneGraph | None) -> dict[str, Any] | str:
        """The model's input, or what is wrong with the image."""
        try:
            pixels, orientation = decode_photo(photo.read(), photo.place)
            size = pixels.shape[1], pixels.shape[0]
            check_size(photo.place, size, photo.size or size)
            own: list[Any] = []
            if given is not None:
                check_size(photo.place, size, (given.width or size[0], given.height or size[1]))
                turned = orientation if self.boxes and self.boxes.upright else AS_STORED
                boxes = stored_boxes(given.boxes, 1, turned)
                own = [boxes * (size * 2) if given.normalized else boxes]
                own += [GivenBoxes.labels(given), given.scores] if self.keep_labels else []
            if not photo.loose or (own and not self.model._turns_given_boxes):
                orientation = AS_STORED
            with located(photo.place):
                return {**self.model._prepare(pixels, orientation, *own), "file_name": photo.path}
        except StaleIndexError:
            raise
        except InputError as error:
            return str(error)

    @cached_property
    def identity(self) -> dict[str, Any]:
        listed = ascii([self.photos.ids, self.photos.sizes()]).encode()
        return {
            **self.model._identity(),
            "names": digest([ascii(self.model.vocabulary).encode()]),
            "images": digest([listed, self._first_image()]),
            "boxes": self.boxes and self.boxes.digest,
            **self.more,
        }

    def _first_image(self) -> bytes:
        """Tells apart two folders whose files are numbered alike."""
        try:
            return self.photos[0].read()
        except InputError:
            return b""


def _progress(items: Iterator[Any], done: int, total: int) -> tqdm:
    """In a log file, a line every half minute. The rate is images a second, however low."""
    pace = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30, "delay": 30}
    form = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"
    return tqdm(items, initial=done, total=total, unit=" images", bar_format=form, **pace)
