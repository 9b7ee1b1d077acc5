"""Scores a model's outputs as they come, and stores them."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..data.catalog import load_dataset
from ..datasets.open import open_dataset
from ..formats.jsonl import graph_line, header_line
from ..formats.open_images.submission import write_submission
from ..metrics.report import format_result, summary
from ..metrics.scorer import Scorer
from ..metrics.tally import Tally
from ..utils.errors import InputError, located
from ..utils.files import StrPath, atomic_write, draft_file, remove_partial_files, write_json
from ..vocabulary import Vocabulary
from .outputs import to_scene_graph

logger = logging.getLogger(__name__)

_PREDICTIONS = "predictions.jsonl"


class SceneGraphEvaluator(DatasetEvaluator):
    """Gives the numbers of `sgg_d2.evaluate`, as `{mode: {key: per cent}}`."""

    def __init__(
        self,
        dataset_name: str,
        *,
        mode: str = "sgdet",
        protocol: str | None = None,
        train: Sequence[str] = (),
        vocabulary: Vocabulary | None = None,
        output_dir: StrPath | None = None,
        ranking: str | None = None,
        triplets_per_image: int | None = None,
        logit_adjustment: float | None = None,
    ) -> None:
        """
        Args:
            dataset_name: a registered name or a path.
            protocol: any of docs/protocols.md. By default the dataset's format picks it.
            train: for the zero-shot recall of "tang", the names or paths of the training sets.
            vocabulary: the model's, if it is not the dataset's.
            output_dir: gets predictions.jsonl, metrics.json and, on Open Images, submission.csv.
                All processes must see it.
            ranking, triplets_per_image, logit_adjustment: the model's settings, for the header.
        """
        self._truth = load_dataset(dataset_name)
        self._vocabulary = vocabulary or self._truth.vocabulary
        seen = chain(*map(load_dataset, train)) if train else None
        self._scorer = Scorer(self._truth, self._vocabulary, protocol, mode, train=seen)
        self._folder = None if output_dir is None else Path(output_dir)
        about = {"mode": mode, "ranking": ranking, "triplets_per_image": triplets_per_image}
        self._header = header_line(self._vocabulary, **about, logit_adjustment=logit_adjustment)
        self._files = ExitStack()
        self._shard: IO[bytes] | None = None  # this process's lines

    def reset(self) -> None:
        self._scorer.reset()
        self._drop_shard()
        if self._folder is not None:
            self._shard = self._files.enter_context(draft_file(self._folder / _PREDICTIONS))

    def _drop_shard(self) -> None:
        with suppress(OSError):  # its last line may have found the disk full
            self._files.close()

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs):
            truth = self._truth.get(str(record["image_id"]))
            if truth is None:
                raise InputError(f"{self._truth.path} has no image {record['image_id']!r}")
            if truth.image_id in self._scorer.image_ids:
                continue  # a linelist's repeat, from a stock loader
            image = {k: getattr(truth, k) for k in ("image_id", "image_path", "width", "height")}
            image["normalized"] = truth.normalized and truth.width is None
            with located(f"the model's output for image {truth.image_id!r}"):
                graph = to_scene_graph(output, vocabulary=self._vocabulary, **image)
                self._scorer.add(graph, truth)
            if self._folder is not None:
                assert self._shard is not None, "reset() comes first"
                self._shard.write(graph_line(graph, self._folder))

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        if self._shard is not None:
            self._shard.flush()
            os.fsync(self._shard.fileno())  # for a reader on another machine
        shard = self._shard and Path(self._shard.name).name
        everyone = comm.gather((self._scorer.take_tally(), shard))
        result = self._sum_up(*zip(*everyone)) if comm.is_main_process() else None
        comm.synchronize()  # the shards have been read
        self._drop_shard()
        return result

    def _sum_up(self, tallies: Sequence[Tally], shards: Sequence[str]) -> dict[str, Any]:
        for tally in tallies:
            if repeated := tally.image_ids.keys() & self._scorer.image_ids.keys():
                raise InputError(
                    f"{self._truth.path}: two processes were given the image {min(repeated)!r}; "
                    "use SceneGraphTrainer.build_test_loader, which gives each once"
                )
            self._scorer.merge(tally)
        result = self._scorer.result()
        if self._folder is not None:
            self._store(self._folder, result, shards)
        logger.info(f"Results on {self._truth.path}\n{format_result(result)}")
        metrics = {k: 100 * v for k, v in summary(result).items() if v is not None}
        return {result["mode"]: metrics}

    def _store(self, folder: Path, result: dict[str, Any], shards: Sequence[str]) -> None:
        """Each process had a run of the images, so their shards in order are the whole file."""
        with atomic_write(predictions := folder / _PREDICTIONS) as file:
            file.write(self._header)
            for name in shards:
                with open(folder / name, "rb") as shard:
                    shutil.copyfileobj(shard, file)
            # Inside, so that a full disk leaves the earlier pair of files as it was.
            file.flush()
            write_json(folder / "metrics.json", result)
        remove_partial_files(folder, [_PREDICTIONS])
        if self._vocabulary.codes:
            write_submission(folder / "submission.csv", open_dataset(predictions))
