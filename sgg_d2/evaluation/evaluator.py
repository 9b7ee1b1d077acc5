"""Scores a model's outputs as they come, and stores them."""

import logging
import shutil
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..data.catalog import load_dataset
from ..errors import InputError, located
from ..files import StrPath, write_json, writing
from ..formats.jsonl import graph_line, header_line
from ..metrics.report import format_result
from ..metrics.scorer import Scorer
from ..vocabulary import Vocabulary
from .outputs import to_scene_graph

logger = logging.getLogger(__name__)


class SceneGraphEvaluator(DatasetEvaluator):
    """Gives the numbers of `sgg_d2.evaluate`, as `{mode: {key: per cent}}`."""

    def __init__(
        self,
        dataset_name: str,
        *,
        mode: str = "sgdet",
        protocol: str | None = None,
        vocabulary: Vocabulary | None = None,
        output_dir: StrPath | None = None,
        ranking: str | None = None,
        triplets_per_image: int | None = None,
    ) -> None:
        """
        Args:
            dataset_name: a registered name or a path.
            vocabulary: the model's, if it is not the dataset's.
            output_dir: gets predictions.jsonl and metrics.json. All processes must see it.
            ranking, triplets_per_image: the model's settings, for the header of the former.
        """
        self._truth = load_dataset(dataset_name)
        self._vocabulary = vocabulary or self._truth.vocabulary
        self._scorer = Scorer(self._truth, self._vocabulary, protocol, mode)
        self._folder = None if output_dir is None else Path(output_dir)
        about = {"mode": mode, "ranking": ranking, "triplets_per_image": triplets_per_image}
        self._header = header_line(self._vocabulary, **about)

    def _shard(self, rank: int) -> Path:
        assert self._folder is not None
        return self._folder / f".predictions.{rank}.partial"

    def reset(self) -> None:
        self._scorer.scored.clear()
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._shard(comm.get_rank()).write_bytes(b"")

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs):
            truth = self._truth.get(str(record["image_id"]))
            if truth is None:
                raise InputError(f"{self._truth.path} has no image {record['image_id']!r}")
            if truth.image_id in self._scorer.scored:
                continue  # a linelist's repeat, from a stock loader
            image = {k: getattr(truth, k) for k in ("image_id", "image_path", "width", "height")}
            with located(f"the model's output for image {truth.image_id!r}"):
                graph = to_scene_graph(output, vocabulary=self._vocabulary, **image)
            self._scorer.add(truth, graph)
            if self._folder is not None:
                with open(self._shard(comm.get_rank()), "ab") as shard:
                    shard.write(graph_line(graph, self._folder))

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        everyone = comm.gather(self._scorer.scored)
        if not comm.is_main_process():
            return None
        for scored in everyone[1:]:
            self._scorer.scored.update(scored)
        result = self._scorer.result()
        if not self._vocabulary.predicates:
            result["metrics"] = dict.fromkeys(result["metrics"])
            result["warnings"].append("the model predicts no relations, so it has no recall")
        if self._folder is not None:
            self._merge_shards(self._folder / "predictions.jsonl", len(everyone))
            write_json(self._folder / "metrics.json", result)
        logger.info(f"Results on {self._truth.path}\n{format_result(result)}")
        metrics = {k: 100 * v for k, v in result["metrics"].items() if v is not None}
        return {result["mode"]: metrics}

    def _merge_shards(self, path: Path, count: int) -> None:
        with writing(path) as file:
            file.write(self._header)
            for rank in range(count):
                with open(self._shard(rank), "rb") as shard:
                    shutil.copyfileobj(shard, file)
        for rank in range(count):
            self._shard(rank).unlink()
