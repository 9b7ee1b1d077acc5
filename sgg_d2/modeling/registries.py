"""Looking up the parts that a config names."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from fvcore.common.registry import Registry

from ..utils.errors import InputError, brief

RELATIONS_LEFT_OUT = (
    "would never call the relation head; use SceneGraphRCNN as the MODEL.META_ARCHITECTURE, or "
    "call a RelationStage from a meta-architecture of your own"
)


def lookup(registry: Registry, name: str, key: str) -> Any:
    """Return the entry of `registry` called `name`, which is the value of the config key `key`."""
    if not isinstance(name, str) or name not in registry:
        choices = ", ".join(entry for entry, _ in registry)
        raise InputError(
            f"{key} is {brief(name)}; choose from {choices}; or, if a plug-in defines it, name "
            "that plug-in with --plugin FILE_OR_MODULE"
        )
    return registry.get(name)


def meta_architecture(cfg: CfgNode) -> type:
    """Return the class of the configured model. Raise if it would leave the relation head out."""
    architecture = lookup(
        META_ARCH_REGISTRY, cfg.MODEL.META_ARCHITECTURE, "MODEL.META_ARCHITECTURE"
    )
    if cfg.MODEL.RELATION_ON and architecture.__module__.startswith("detectron2."):
        name = cfg.MODEL.META_ARCHITECTURE
        raise InputError(f"MODEL.RELATION_ON is set, but {name} {RELATIONS_LEFT_OUT}")
    return architecture
