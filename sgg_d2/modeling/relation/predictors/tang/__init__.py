"""The heads of Tang et al.'s Scene-Graph-Benchmark, and PE-Net, which was built on it."""

from .penet import PENet
from .transformer import Transformer
from .vctree import VCTree

__all__ = ["PENet", "Transformer", "VCTree"]
