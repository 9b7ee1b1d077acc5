"""The outputs of `sgg-d2 predict`: JSON Lines, visualizations, and text in the terminal."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import TextIO

import numpy as np
import orjson
from tqdm import tqdm

from ..graph.events import find_events
from ..graph.scene_graph import SceneGraph
from ..graph.vocabulary import Vocabulary
from ..io.formats.base import ReadOptions
from ..io.formats.jsonl import JsonLinesDataset, graph_line, parse_line
from ..io.images import InputImages
from ..io.outputs import PICTURES, PREDICTIONS
from ..runtime.tracking import Tracker, write_events
from ..runtime.writers import JsonLinesWriter, Manifest, Record
from ..utils.errors import printable
from ..utils.video import write_video
from ..viewer.text import heading, with_scores

EVENTS = "events.csv"
PRINTED_FORMS = ("scores", "text", "json")
_MOST_PRINTED_AGAIN = 20  # graphs with scores, when a finished job is run again


def picture_name(image_id: str, suffix: str) -> str:
    """Return a safe file name for an image id. A changed id gets a digest, to stay unique."""
    name = re.sub(r"[^\w .-]|^\.", "_", image_id)[:50]
    if name != image_id:
        name += "-" + blake2b(image_id.encode(), digest_size=4).hexdigest()
    return f"{name}.{suffix}"


class PredictWriter(JsonLinesWriter):
    """Writes predictions.jsonl, events.csv and pictures/ in `out`, and prints each graph in order.

    Args:
        pictures: The format of the images' visualizations, or "none" to draw nothing.
        form: One of PRINTED_FORMS, or None to print nothing.
    """

    is_live = True
    keeps_earlier = True

    def __init__(self, out: Path, images: InputImages, pictures: str, form: str | None) -> None:
        super().__init__(out / PREDICTIONS, images)
        self.out = out
        self._pictures = pictures
        self._form = form
        self.has_written = False
        # Frames are tracked while the chunks are merged, so no tracker's state needs to be saved.
        self._trackers: dict[int, Tracker] = {}
        for video, indices in images.videos.values():
            self._trackers |= dict.fromkeys(indices, Tracker(video.step))

    def record(self, index: int, result: SceneGraph | str) -> Record:
        record = super().record(index, result)
        if isinstance(result, SceneGraph) and result.time is None and self._pictures != "none":
            from ..viewer.draw import render  # Matplotlib takes a while to import

            graph = replace(result, image_loader=self.images[index].read)
            record["picture"] = render(graph, self._pictures)
        return record

    def write(
        self, path: Path, records: Iterable[Record], vocabulary: Vocabulary, job: Manifest
    ) -> None:
        folder = path.with_name(PICTURES)
        folder.mkdir()
        self.has_written = True
        super().write(path, self._shown(records, vocabulary, folder), vocabulary, job)
        if self.images.videos:
            graphs = JsonLinesDataset(path, ReadOptions())
            write_events(path.with_name(EVENTS), find_events(graphs))
            if self._pictures != "none":
                self._draw_videos(graphs, folder)

    def _shown(
        self, records: Iterable[Record], vocabulary: Vocabulary, folder: Path
    ) -> Iterator[Record]:
        """Yield the records, after tracking and printing each and saving its visualization."""
        for index, record in enumerate(records):
            if "unreadable" in record:
                _print_above_bar(printable(record["unreadable"].decode()), sys.stderr)
            else:
                graph = parse_line(record["line"], vocabulary)
                if index in self._trackers:
                    graph = self._trackers[index].update(graph)
                    graph.video_path = self.images[index].video
                    record["line"] = graph_line(graph, self.out, relative=True)
                self._print(index, graph)
            if "picture" in record:
                name = picture_name(self.images.ids[index], self._pictures)
                (folder / name).write_bytes(record["picture"])
            yield record

    def _draw_videos(self, graphs: JsonLinesDataset, folder: Path) -> None:
        from ..viewer.draw import draw_on_frame

        for name, (video, indices) in self.images.videos.items():
            bar = tqdm(indices, "Drawing", unit=" frames", leave=False, disable=None)
            pairs = zip(video.chosen, map(graphs.__getitem__, bar))
            frames = (
                (graph.time, draw_on_frame(video.pixels(number), graph))
                for number, graph in pairs
                if graph.time is not None  # an unreadable frame has none
            )
            write_video(folder / picture_name(name, "mp4"), frames)
            video.close()

    def print_finished(self) -> None:
        """Print the graphs of a job that was finished before."""
        graphs = JsonLinesDataset(self.path, ReadOptions())
        limit = {None: 0, "scores": _MOST_PRINTED_AGAIN}.get(self._form)  # programs read the others
        for index in range(len(graphs))[:limit]:
            if (graph := graphs[index]).width is not None:
                self._print(index, graph)

    def _print(self, index: int, graph: SceneGraph) -> None:
        if self._form is None:
            return
        image = self.images[index]
        graph = replace(graph, image_path=image.path)
        if graph.names.attributes and not len(graph.attributes):
            graph.attribute_scores = np.zeros(0)  # a stored line reads back without them
        if self._form == "json":
            source = {"image": image.path} if image.time is None else {"video": image.video}
            text = orjson.dumps({"id": graph.image_id, **source, **graph.to_dict()}).decode()
        else:
            body = graph.to_text() if self._form == "text" else with_scores(graph)
            text = f"{heading(graph)}\n{body}"
        _print_above_bar(text, sys.stdout)

    def files(self) -> list[Path]:
        earlier = self.finished_job() or {}
        has_pictures = {self._pictures, earlier.get("pictures", "none")} != {"none"}
        owned = {EVENTS: self.images.videos or earlier.get("events"), PICTURES: has_pictures}
        return [self.path, *(self.out / name for name, is_used in owned.items() if is_used)]


def _print_above_bar(text: str, file: TextIO) -> None:
    """Print above a terminal's progress bar. In a log file the bar is not drawn again."""
    if sys.stderr.isatty():
        tqdm.write(text, file)
    else:
        print(text, file=file, flush=True)
