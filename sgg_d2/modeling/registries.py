"""Looking up a part that a config names."""

from typing import Any

from fvcore.common.registry import Registry

from ..utils.errors import check_choice


def lookup(registry: Registry, name: str, key: str) -> Any:
    """The entry called `name`. `key` is the config key that holds the name."""
    check_choice(key, name, [entry for entry, _ in registry])
    return registry.get(name)
