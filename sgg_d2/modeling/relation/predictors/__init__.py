"""The relation methods that ship with the package. Importing one registers it."""

from .frequency import Freq
from .grcnn import GRCNN
from .imp import IMP
from .motifs import Motifs
from .msdn import MSDN
from .open import OpenPairTransformer
from .pair_transformer import PairTransformer
from .reldn import RelDN
from .tang import PENet, Transformer, VCTree

__all__ = [
    "GRCNN",
    "IMP",
    "MSDN",
    "Freq",
    "Motifs",
    "OpenPairTransformer",
    "PENet",
    "PairTransformer",
    "RelDN",
    "Transformer",
    "VCTree",
]
