"""Running a model over many images into files, in one process or in several."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from detectron2.utils import comm
from tqdm import tqdm

from ..datasets.detections import GivenBoxes
from ..datasets.images import Photo, Photos
from ..engine.launch import patient_gather, require_shared
from ..graph import SceneGraph
from ..utils.errors import InputError, StaleIndexError, located
from ..utils.files import digest, name_file_if_disk_full
from ..utils.images import check_size, decode_photo
from ..utils.orientation import AS_STORED, stored_boxes
from ..utils.system import run_in_threads
from .image_model import ImageModel
from .journal import JobWriter, Shards, share_of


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

    def run(self, make_writer: Callable[..., JobWriter]) -> Report | None:
        """Go on with what an equal job left, or else start. Only the main process gets a report."""
        about = {"vocabulary": self.model.vocabulary, "job": self.identity}
        writer, count = make_writer(image_ids=self.photos.ids, **about), len(self.photos)
        shards, gather = Shards(writer), patient_gather()
        if any(theirs != shards.name for theirs in gather(shards.name)):
            raise InputError("the processes differ in their model, their settings or their images")
        require_shared(writer.paths[0].parent)
        with name_file_if_disk_full(writer.paths[0].parent), ExitStack() as stack:
            tables = writer.open(stack) if comm.is_main_process() else None
            missing = gather(shards.missing(tables, count) if tables else [])[0]
            resumed, start = count - sum(map(len, missing)), time.perf_counter()
            own = share_of(missing, comm.get_rank(), comm.get_world_size())
            with _progress(resumed, count) as bar:
                for images in own:
                    with ExitStack() as own_files:
                        goes_on = tables is not None and images.start == tables.done
                        target = tables if goes_on else shards.open(own_files, images.start)
                        assert target is not None
                        for index, result in self._results(own_files, images):
                            target.append(writer.rows(index, result))
                            bar.update(min(comm.get_world_size(), count - bar.n))
            gather(None)
            if not comm.is_main_process():
                return None
            if tables is not None:
                shards.merge_into(tables, count)
            unreadable = writer.finish(tables)
        return Report(count, resumed, unreadable, time.perf_counter() - start)

    def _results(self, stack: ExitStack, images: range) -> Iterator[tuple[int, SceneGraph | str]]:
        """One image at a time, so that no result depends on where a run or a share began."""
        inputs = stack.enter_context(closing(run_in_threads(map(self._task, images))))
        for index, prepared in zip(images, inputs):
            if isinstance(prepared, str):
                yield index, prepared
                continue
            image_id = self.photos.ids[index]
            with located(f"the model's output for image {image_id!r}"):
                graph = self.model._predict(prepared, image_id)
            graph.image_path = prepared["file_name"]
            yield index, graph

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
            if not photo.standalone or (own and not self.model._turns_given_boxes):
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


def _progress(done: int, total: int) -> tqdm:
    """In a log file, a line every half minute. The main process's pace stands for that of all."""
    pace = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30, "delay": 30}
    form = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}]"
    hidden = not comm.is_main_process()
    return tqdm(initial=done, total=total, unit=" images", bar_format=form, disable=hidden, **pace)
