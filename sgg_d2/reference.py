"""What the paper's code does to labels on loading. Protocols do it too, and readers never."""

import numpy as np

from .vocabulary import Vocabulary

# GQA generates these two for nearly every pair. The paper's Visual Genome loader discards them.
DISCARDED_PREDICATES = ("to the left of", "to the right of")


def not_discarded(predicates: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    """(R,) bool, for (R,) predicate ids."""
    names = vocabulary.predicates
    discarded = [names.index(name) for name in DISCARDED_PREDICATES if name in names]
    return ~np.isin(predicates, discarded) if discarded else np.ones(len(predicates), bool)
