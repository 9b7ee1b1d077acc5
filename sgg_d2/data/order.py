"""The order in which a run draws its training images, which a resumed run can go on with."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.samplers import (
    RandomSubsetTrainingSampler,
    RepeatFactorTrainingSampler,
    TrainingSampler,
)
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from torch.utils.data import Dataset, get_worker_info

from ..utils.errors import check_choice

logger = logging.getLogger(__name__)

SamplerOfSeed = Callable[[int], Iterable[int]]

_STOCK_SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler", "RandomSubsetTrainingSampler")
_BY_PREDICATE = "RarePredicateSampler"


class Draw(NamedTuple):
    """One use of a training image: its index, and what decides its augmentation."""

    image: int
    entropy: tuple[int, ...]


def predicate_repeat_factors(predicates: Sequence[Set[str]], threshold: float) -> list[float]:
    """Return how often each image is drawn in an epoch, given the predicates that each has.

    That is sqrt(threshold / f) and at least 1, where f is the share of the images that have the
    image's rarest predicate.
    """
    counts = Counter(name for names in predicates for name in names)
    rarest = [min((counts[name] for name in names), default=math.inf) for names in predicates]
    return [max(math.sqrt(threshold * len(predicates) / count), 1.0) for count in rarest]


def sampler_of_seed(cfg: CfgNode, dataset: Any, predicates: Sequence[Set[str]]) -> SamplerOfSeed:
    """Return the function that builds DATALOADER.SAMPLER_TRAIN, given a seed.

    Args:
        dataset: The training set's dicts.
        predicates: The names of each image's predicates.
    """
    node = cfg.DATALOADER
    check_choice("DATALOADER.SAMPLER_TRAIN", node.SAMPLER_TRAIN, (*_STOCK_SAMPLERS, _BY_PREDICATE))
    if node.SAMPLER_TRAIN == _BY_PREDICATE:
        repeats = torch.tensor(predicate_repeat_factors(predicates, node.REPEAT_THRESHOLD))
        if repeats.max() == 1:
            logger.warning(f"{_BY_PREDICATE} repeats no image; raise DATALOADER.REPEAT_THRESHOLD.")
        return lambda seed: RepeatFactorTrainingSampler(repeats, seed=seed)
    if node.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
        if cfg.MODEL.RELATION_ON:
            logger.warning(
                f"{node.SAMPLER_TRAIN} balances object classes, and not predicates as "
                f"{_BY_PREDICATE} does."
            )
        count_repeats = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency
        repeats = count_repeats(dataset, node.REPEAT_THRESHOLD)
        return lambda seed: RepeatFactorTrainingSampler(repeats, seed=seed)
    if node.SAMPLER_TRAIN == "RandomSubsetTrainingSampler":
        return lambda seed: RandomSubsetTrainingSampler(
            len(dataset), node.RANDOM_SUBSET_RATIO, seed_shuffle=seed, seed_subset=seed + 1
        )
    return lambda seed: TrainingSampler(len(dataset), seed=seed)


@dataclass
class TrainingOrder:
    """A batch sampler without end, whose batches depend only on its seed.

    Attributes:
        batch_size: The images of one step in this process.
        groups: (images,) a batch holds images of one group, such as the wide or the tall ones.
        digest: Identifies the training data.
        seed: The same in all processes.
        images_done: How many images all processes had trained on when this run began.
    """

    sampler_of_seed: SamplerOfSeed
    batch_size: int
    groups: np.ndarray
    digest: str
    seed: int
    images_done: int = 0

    def __iter__(self) -> Iterator[list[Draw]]:
        return islice(self._all_batches(), self.images_done // self._images_per_step, None)

    @property
    def _images_per_step(self) -> int:
        return self.batch_size * comm.get_world_size()

    def _all_batches(self) -> Iterator[list[Draw]]:
        rank = comm.get_rank()
        unfinished: dict[int, list[Draw]] = {}
        for number, image in enumerate(self.sampler_of_seed(self.seed)):
            group = self.groups[image]
            batch = unfinished.setdefault(group, [])
            batch.append(Draw(int(image), (self.seed, rank, number)))
            if len(batch) == self.batch_size:
                yield unfinished.pop(group)

    def state_after(self, steps: int) -> dict[str, Any]:
        """Return what `go_on_from` needs, once this run has made `steps` steps."""
        images = self.images_done + steps * self._images_per_step
        return {"seed": self.seed, "images": images, "digest": self.digest}

    def go_on_from(self, state: dict[str, Any]) -> None:
        """Skip the batches that an earlier run has drawn, unless it had other data."""
        if state["digest"] == self.digest:
            self.seed = state["seed"]
            self.images_done = state["images"]
        else:
            logger.warning(
                "The training data is not what this run had before: its images or labels differ. "
                "Training goes on with the new data. To start afresh, drop --resume."
            )


class DrawnImages(Dataset):
    """A dataset that is indexed by `Draw`."""

    def __init__(self, images: Dataset) -> None:
        self._images = images

    def __getitem__(self, draw: Draw) -> Any:
        # A checkpoint holds the random state of the main process, but cannot hold a worker's.
        if get_worker_info() is not None:
            seed_all_rng(int(np.random.SeedSequence(draw.entropy).generate_state(1)[0]))
        return self._images[draw.image]
