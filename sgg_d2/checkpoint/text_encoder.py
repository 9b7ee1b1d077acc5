"""Giving a model the text embeddings of its classes' names."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modeling import SceneGraphRCNN
from ..modeling.label_embeddings import NameVectors
from ..transforms.renaming import plain_name
from ..utils.errors import InputError
from ..utils.hub import NO_REMOTE_CODE, from_hugging_face
from .reading import stored_vocabulary

_KEYS = "MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER"


@lru_cache(maxsize=1)
def _load(name: str) -> tuple[Any, Any]:
    instead = f"set {_KEYS}.TEXT_ENCODER to a folder with its files"
    # A seeded run is then the same whether or not an earlier one has loaded the encoder.
    with torch.random.fork_rng([]), from_hugging_face(name, "text model", instead) as library:
        model = library.AutoModel.from_pretrained(name, weights_only=True, **NO_REMOTE_CODE)
        return library.AutoTokenizer.from_pretrained(name, **NO_REMOTE_CODE), model.eval()


@torch.no_grad()
def embed_names(table: NameVectors, names: Sequence[str]) -> Tensor:
    """(len(names), dim): the mean of each name's tokens, of length 1."""
    rows, dim = [], table.vectors.shape[1]
    for name in names:  # singly, so that no vector depends on the padding of another
        tokenizer, model = _load(table.encoder)
        tokens = tokenizer(plain_name(name), truncation=True, return_tensors="pt")
        rows.append(model(**tokens).last_hidden_state.float().mean(dim=1))
    if rows and (found := rows[0].shape[1]) != dim:
        raise InputError(f"{table.encoder} gives {found} values, and {_KEYS}.TEXT_DIM is {dim}")
    return F.normalize(torch.cat([torch.zeros(0, dim), *rows]))


def _tables(model: SceneGraphRCNN) -> dict[str, NameVectors]:
    return {f"{key}.vectors": x for key, x in model.named_modules() if isinstance(x, NameVectors)}


def fill_name_vectors(model: SceneGraphRCNN, but: Collection[str]) -> None:
    """All tables, `but` those with these keys."""
    for key, table in _tables(model).items():
        if key not in but:
            assert model.vocabulary is not None
            table.vectors.copy_(embed_names(table, model.vocabulary.objects))


def add_classes(model: SceneGraphRCNN, names: Sequence[str]) -> Sequence[str]:
    """For a model whose layout has `any_classes`. Returns all its classes."""
    assert model.vocabulary is not None
    for table in _tables(model).values():
        table.vectors = torch.cat([table.vectors, embed_names(table, names).to(table.vectors)])
    model.vocabulary = replace(model.vocabulary, objects=[*model.vocabulary.objects, *names])
    model.roi_heads.num_classes = len(model.vocabulary.objects)
    return model.vocabulary.objects


def vectors_by_name(model: SceneGraphRCNN, checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """The checkpoint's tables for the model's classes. Only a new name needs the text model."""
    assert model.vocabulary is not None
    theirs, ours, state = stored_vocabulary(checkpoint).objects, model.vocabulary.objects, {}
    for key, table in _tables(model).items():
        stored = checkpoint["model"].get(key)
        if stored is not None and stored.shape == (len(theirs), table.vectors.shape[1]):
            rows = dict(zip(theirs, stored))
            new = [name for name in ours if name not in rows]
            rows.update(zip(new, embed_names(table, new)))
            state[key] = torch.stack([rows[name] for name in ours])
    return state
