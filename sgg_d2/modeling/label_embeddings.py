"""Class embeddings that come from the classes' names."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn


class NameVectors(nn.Module):
    """A text model's fixed vector for each object class. Loading fills those that weights lack."""

    vectors: Tensor

    def __init__(self, num_classes: int, dim: int, encoder: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("vectors", torch.zeros(num_classes, dim))

    def forward(self, labels: Tensor) -> Tensor:
        """(N,) to (N, dim), with values of about 1."""
        return self.vectors[labels] * self.vectors.shape[1] ** 0.5


class ClassEmbedding(nn.Embedding):
    """A row for each object class and one more. `start_from` fills those that the weights lack."""

    def __init__(self, num_classes: int, dim: int, last_word: str = "") -> None:
        """`last_word` is what the last row stands for, if it is a word."""
        super().__init__(num_classes + 1, dim)
        self.last_word = last_word

    def words(self, names: Sequence[str]) -> list[list[str]]:
        """For each row, the words to look up: its name, then its longest word, in either case."""
        longest = [max(re.split(r"[\s_]+", name), key=len) for name in names]
        rows = [[a, a.lower(), b, b.lower()] for a, b in zip(names, longest)]
        return [*rows, [self.last_word]]

    @torch.no_grad()
    def fill_words(self, names: Sequence[str], vectors: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the names that have no vector. Their rows stay random."""
        found = [next(filter(vectors.__contains__, words), None) for words in self.words(names)]
        for row, word in zip(self.weight, found):
            if word is not None:
                row.copy_(torch.from_numpy(vectors[word]))
        return [name for name, word in zip(names, found) if word is None]
