"""Our config keys, loading and checking a config, and plug-ins."""

from .defaults import add_sgg_config
from .loading import load_config
from .plugins import default_config, load_plugins

__all__ = ["add_sgg_config", "default_config", "load_config", "load_plugins"]
