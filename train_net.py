#!/usr/bin/env python
"""Train or test a scene graph model, with Detectron2's usual flags. See docs/training.md."""

import sys

from sgg_d2.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", sys.argv[1:], prog="train_net.py"))
