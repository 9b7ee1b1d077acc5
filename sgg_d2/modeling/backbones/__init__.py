"""Backbones. Importing this package registers them with Detectron2."""

from . import bilinear_fpn, cached, vit  # noqa: F401
