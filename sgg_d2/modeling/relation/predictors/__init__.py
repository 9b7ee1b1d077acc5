"""The relation methods that ship with the package. Importing one registers it."""

from .frequency import Freq
from .reldn import RelDN

__all__ = ["Freq", "RelDN"]
