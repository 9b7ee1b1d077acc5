#!/usr/bin/env python
"""Train or test a scene graph model, with Detectron2's usual flags. See docs/training.md.

As it stands, this does what `sgg-d2 train` does. Copy it to add config keys or change the trainer.
"""

import argparse
from typing import Any

from detectron2.config import CfgNode

from sgg_d2.cli.train import argument_parser, config_from_flags, launch_script, train_or_test
from sgg_d2.config import default_config
from sgg_d2.data import SceneGraphMapper, build_train_loader
from sgg_d2.engine import SceneGraphTrainer


class Trainer(SceneGraphTrainer):
    """A DefaultTrainer: override `build_optimizer`, `build_hooks` and the others as usual."""

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        mapper = SceneGraphMapper(cfg, is_train=True)  # pass augmentations=[...] to change them
        return build_train_loader(cfg, mapper)


def setup(args: argparse.Namespace) -> CfgNode:
    """Return the config: the defaults, then --config-file, then the flags and KEY VALUE pairs."""
    defaults = default_config()  # add keys of your own to this, and register your datasets here
    return config_from_flags(args, defaults)


def main(args: argparse.Namespace) -> None:
    cfg = setup(args)
    train_or_test(cfg, args, Trainer)


if __name__ == "__main__":
    launch_script(main, argument_parser())
