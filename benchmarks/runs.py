"""What the benchmarks that train have in common."""

from pathlib import Path
from typing import Any

import numpy as np

from sgg_d2 import SceneGraphDataset, open_dataset
from sgg_d2.config.loading import config_path
from sgg_d2.engine import load_config
from sgg_d2.engine.run import run_quietly
from sgg_d2.metrics.comparison import MetricSet
from sgg_d2.metrics.statistics import Metric, bootstrap

# A table's column: the mode, the protocol and the figure.
Column = tuple[str, str, str]
_DONE = "finished"


def train(config: str, folder: Path, seed: int, *overrides: Any) -> Path:
    """A run that `folder` already holds is not made again."""
    if not (folder / _DONE).exists():
        cfg = load_config(config_path(f"{config}.yaml"), overrides)
        cfg.OUTPUT_DIR, cfg.SEED = str(folder), seed
        # It changes a run's time and not its result, and runs in one process share its maps.
        if cfg.MODEL.RELATION_BACKBONE.NAME == "build_resnet_fpn_backbone":
            cfg.MODEL.RELATION_BACKBONE.NAME = "build_cached_resnet_fpn_backbone"
        run_quietly(cfg)
        (folder / _DONE).touch()
    return folder


def predictions(folder: Path, mode: str) -> SceneGraphDataset:
    (file,) = folder.glob(f"inference/*/{mode}/predictions.jsonl")
    return open_dataset(file)


def figure(truth: SceneGraphDataset, folder: Path, column: Column) -> Metric:
    mode, protocol, key = column
    return MetricSet(truth, protocol, keys=[key]).metrics(predictions(folder, mode), mode)[key]


def value(truth: SceneGraphDataset, metric: Metric) -> float:
    return 100 * (metric(np.ones(len(truth) + 1)) or 0)


def with_interval(truth: SceneGraphDataset, metric: Metric) -> str:
    low, high = bootstrap({"": metric}, len(truth), seed=0)[""]
    return f"{value(truth, metric):.1f} ({100 * low:.1f} to {100 * high:.1f})"


def with_range(values: list[float]) -> str:
    spread = f" ({min(values):.1f} to {max(values):.1f})" if values[1:] else ""
    return f"{np.mean(values):.1f}{spread}"
