"""Embeddings that come from the names of classes, predicates or attributes."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..graph.renaming import plain_name
from ..graph.vocabulary import Vocabulary
from ..utils.errors import InputError
from ..utils.hub import from_hugging_face, pretrained_arguments

_KEYS = "MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER"


class NameEmbedding(nn.Module):
    """A fixed vector for each name of one kind, made by a Hugging Face text model.

    The vectors are saved with the model, so the text model is needed only for new names.

    Attributes:
        synonyms: Maps a new name's `plain_name` to a known name, whose vector it then gets.
        new_rows: The rows of the names that had to be embedded after the table was first filled.
    """

    vectors: Tensor

    def __init__(self, count: int, dim: int, encoder: str, kind: str = "objects") -> None:
        """
        Args:
            count, dim: The number of names, and the width of the text model's output.
            encoder: The text model's name or folder.
            kind: "objects", "predicates" or "attributes".
        """
        super().__init__()
        self.encoder = encoder
        self.kind = kind
        self.synonyms: Mapping[str, str] = {}
        self.register_buffer("vectors", torch.zeros(count, dim))
        self._names: Sequence[str] | None = None
        self._is_filled = False
        self._new_names: set[str] = set()
        self.new_rows: list[int] = []

    @torch.no_grad()
    def set_vocabulary(self, vocabulary: Vocabulary, statistics: object = None) -> None:
        """Give each name a vector. Known names keep theirs, and the others are embedded."""
        names = getattr(vocabulary, self.kind)
        vectors = self.vectors.cpu()
        rows = zip(self._names or names, vectors, vectors.any(dim=1))
        known = {name: vector for name, vector, is_filled in rows if is_filled}
        plain = {new: known[old] for new, old in self.synonyms.items() if old in known}
        plain |= {plain_name(name): vector for name, vector in known.items()}
        known = {x: plain[plain_name(x)] for x in names if plain_name(x) in plain} | known
        if self._names is not None:
            self._new_names.update(name for name in names if name not in known)
        self.new_rows = [row for row, name in enumerate(names) if name in self._new_names]
        known.update({name: self._embed(name) for name in names if name not in known})
        if names:
            self.vectors = torch.stack([known[name] for name in names]).to(self.vectors)
        self._names = names
        self._is_filled = True

    def _embed(self, name: str) -> Tensor:
        """Return the mean of the name's token vectors, scaled to length 1."""
        tokenizer, model = _load_text_model(self.encoder)
        # One name at a time, so that no vector depends on the padding of another.
        tokens = tokenizer(plain_name(name), truncation=True, return_tensors="pt")
        with torch.autocast("cpu", enabled=False):
            vector = model(**tokens).last_hidden_state.float().mean(dim=1)
        if vector.shape[1] != self.vectors.shape[1]:
            raise InputError(
                f"{self.encoder} gives {vector.shape[1]} values, and {_KEYS}.TEXT_DIM is "
                f"{self.vectors.shape[1]}"
            )
        return F.normalize(vector)[0]

    def forward(self, ids: Tensor | slice) -> Tensor:
        """Map (n,) ids to (n, dim) vectors, whose values are of about size 1."""
        if not self._is_filled:  # looking waits for a GPU, so it is done once
            check_filled(self.vectors, f"the embedding of the {self.kind}' names")
            self._is_filled = True
        return self.vectors[ids] * self.vectors.shape[1] ** 0.5


def check_filled(table: Tensor, what: str) -> None:
    """Raise an InputError if a table that depends on the vocabulary is still all zeros."""
    if not table.any():
        raise InputError(
            f"{what} was never filled; load weights that have it, or call "
            "model.set_vocabulary(vocabulary, statistics)"
        )


@lru_cache(maxsize=1)
def _load_text_model(name: str) -> tuple[Any, Any]:
    instead = f"set {_KEYS}.TEXT_ENCODER to a folder with its files"
    # Forking keeps a seeded run the same whether or not an earlier one has loaded the text model.
    with torch.random.fork_rng([]), from_hugging_face(name, "text model", instead) as library:
        model = library.AutoModel.from_pretrained(**pretrained_arguments(name), weights_only=True)
        return library.AutoTokenizer.from_pretrained(**pretrained_arguments(name)), model.eval()


class ClassEmbedding(nn.Embedding):
    """A learned row for each object class and one more. A new run can start it from GloVe."""

    kind = "objects"
    _averaged_words = slice(1)  # of those words of a name that have a vector

    def __init__(self, num_classes: int, dim: int, last_word: str = "") -> None:
        """`last_word` is what the last row stands for, if it is a word."""
        super().__init__(num_classes + 1, dim)
        self.last_word = last_word

    def words(self, names: Sequence[str]) -> list[list[str]]:
        """Return the words to look up for each row: its name, then its longest word."""
        rows = []
        for name in names:
            longest = max(re.split(r"[\s_]+", name), key=len)
            rows.append([name, name.lower(), longest, longest.lower()])
        return [*rows, [self.last_word]]

    @torch.no_grad()
    def fill_words(self, names: Sequence[str], vectors: Mapping[str, np.ndarray]) -> list[str]:
        """Copy word vectors into the rows, and return the names that have none and stay random."""
        known_words = [[word for word in row if word in vectors] for row in self.words(names)]
        for row, words in zip(self.weight, known_words):
            if words:
                mean = np.mean([vectors[word] for word in words[self._averaged_words]], axis=0)
                row.copy_(torch.from_numpy(mean))
        return [name for name, words in zip(names, known_words) if not words]


class PredicateEmbedding(ClassEmbedding):
    """The same for predicates. One of several words starts from the mean of their vectors."""

    kind = "predicates"
    _averaged_words = slice(None)

    def words(self, names: Sequence[str]) -> list[list[str]]:
        return [re.split(r"[\s_]+", name.lower()) for name in names]
