"""Rebuilds the table in docs/scaling.md of how often a training step waits for the device.

    python benchmarks/device_waits.py [CONFIG ...]

It needs no GPU: the step runs on the tests' mock device, which counts each copy between host and
device and each operation whose result the host must know. The data is V-COCO.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from detectron2.utils.events import EventStorage
from tabulate import tabulate

from sgg_d2.config.loading import config_path
from sgg_d2.engine import SceneGraphTrainer, load_config
from sgg_d2.engine.step import TrainingStep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import mock_device

CONFIGS = ("VCOCO/pair_transformer_R18.yaml", "VCOCO/reldn_R18_FPN.yaml")
IMAGES = 16


def waits_of_step(config: str) -> Counter[str]:
    """Count the second step on one batch. The first fills caches and the optimizer's state."""
    settings = ["SOLVER.IMS_PER_BATCH", IMAGES, "SOLVER.OPTIMIZER", "SGD"]
    cfg = load_config(config_path(config), settings)
    batch = next(iter(SceneGraphTrainer.build_train_loader(cfg)))
    model = SceneGraphTrainer.build_model(cfg)
    with mock_device.running() as device, EventStorage():
        model.to(device)
        optimizer = SceneGraphTrainer.build_optimizer(cfg, model)
        step = TrainingStep(model, [batch, batch], optimizer, "float32")
        step.run_step()
        mock_device.waits.clear()
        step.run_step()
    return mock_device.waits.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description="Count a training step's waits for the device.")
    parser.add_argument("configs", nargs="*", default=CONFIGS, metavar="CONFIG")
    rows = []
    for config in parser.parse_args().configs:
        waits = waits_of_step(config)
        causes = ", ".join(f"{count} {cause}" for cause, count in waits.most_common())
        rows.append([config, waits.total(), causes])
    print(tabulate(rows, ["Config", "Waits", "Causes"], "github"))


if __name__ == "__main__":
    main()
