"""Checking that weights fit a model, and putting them in."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import ResNet
from torch import Tensor, nn

from ..analysis.prior import count_prior, read_prior
from ..data.build import training_graphs
from ..data.catalog import load_dataset
from ..datasets.builtin import find_file
from ..modeling import SceneGraphRCNN
from ..modeling.layout import model_layout
from ..modeling.relation.prior import PriorTable
from ..transforms.adjustment import count_predicates
from ..utils.errors import InputError, abbreviate
from ..vocabulary import KINDS
from .reading import stored_config, stored_predicate_counts, stored_vocabulary
from .text_encoder import fill_name_vectors, vectors_by_name

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
RELATION_PARTS = ("relation_backbone.", "roi_heads.relation_head.")
_MEANING = (
    ("INPUT", "FORMAT"),
    *(("MODEL", key) for key in ("PIXEL_MEAN", "PIXEL_STD", "LEGACY_BOX_ARITHMETIC")),
)


def load_strictly(model: SceneGraphRCNN, checkpoint: dict[str, Any], cfg: CfgNode) -> None:
    """For resuming and testing. Only a prior that is not trained may be absent: it is counted."""
    any_classes = model_layout(cfg).any_classes
    for kind, names in other_names(model, checkpoint):
        if any_classes and kind == "objects":
            checkpoint["model"].update(vectors_by_name(model, checkpoint))
            continue
        differing = abbreviate([repr(name) for name in sorted(names)]) or "their order differs"
        raise InputError(f"its {kind} are not the model's: {differing}")
    state = checkpoint["model"]
    counted = {key for key, table in prior_tables(model).items() if not table.trained}
    _refuse_gaps(model, state, optional=counted)
    # A part of a model can be tested alone, such as its detector. A part of its relation stage
    # gives other numbers than were trained for.
    head, own = model.roi_heads.relation_head, model.state_dict()
    learned = head is not None and head.loss is not None
    if learned and (surplus := [k for k in state if k.startswith(RELATION_PARTS) and k not in own]):
        raise InputError(f"the configured model has no place for {name_parts(surplus, state)}")
    _warn_of_other_input(checkpoint, cfg)
    apply_state(model, state, cfg)
    counts = stored_predicate_counts(checkpoint)
    if head is not None and (counts or cfg.TEST.LOGIT_ADJUSTMENT):
        head.predicate_counts = counts or training_counts(model, cfg)


def training_counts(model: SceneGraphRCNN, cfg: CfgNode) -> list[int]:
    """How often the training sets have each predicate."""
    assert model.vocabulary is not None
    if not cfg.DATASETS.TRAIN:
        raise InputError(
            "TEST.LOGIT_ADJUSTMENT needs the predicates' frequencies, which these weights lack; "
            "name their training set in DATASETS.TRAIN"
        )
    return count_predicates(map(load_dataset, cfg.DATASETS.TRAIN), model.vocabulary).tolist()


def load_whole(model: nn.Module, state: State) -> None:
    """The same for a model that is not ours."""
    # Weights from Caffe2 have no statistics, and then the fresh ones are right.
    _refuse_gaps(model, state, [key for key in model.state_dict() if ".norm.running_" in key])
    _put_in(model, state)


def _put_in(model: nn.Module, state: State) -> None:
    """Those of the tensors that the model has a place for."""
    # The state_dict's version tags keep norm layers from treating the tensors as an old format.
    own = model.state_dict()
    own.update({key: tensor for key, tensor in state.items() if key in own})
    model.load_state_dict(own)


def _refuse_gaps(model: nn.Module, state: State, optional: Collection[str]) -> None:
    wanted = wanted_tensors(model)
    refuse_shapes(misshaped_keys(state, wanted), state, wanted)
    if missing := [key for key in wanted if key not in state and key not in optional]:
        raise InputError(
            f"{len(missing)} of the model's tensors are missing: {abbreviate(missing, 3)}"
        )
    refuse_partial_resnets(model, state, wanted)


def _warn_of_other_input(checkpoint: dict[str, Any], cfg: CfgNode) -> None:
    """These settings change what the tensors mean, and not their shapes."""
    trained = stored_config(checkpoint)
    for node, key in _MEANING:
        if (theirs := trained.get(node, {}).get(key)) not in (None, cfg[node][key]):
            logger.warning(f"{node}.{key} is {cfg[node][key]}, and was {theirs} in training.")


def wanted_tensors(model: nn.Module) -> State:
    # Batch norm's step count plays no part at a fixed momentum, and frozen norms have none.
    return {k: v for k, v in model.state_dict().items() if not k.endswith("num_batches_tracked")}


def has_prefix(state: State, prefix: str) -> bool:
    return any(key.startswith(prefix) for key in state)


def misshaped_keys(state: State, wanted: State) -> list[str]:
    return [key for key in wanted if key in state and state[key].shape != wanted[key].shape]


def refuse_shapes(keys: list[str], state: State, wanted: State) -> None:
    if keys:
        found, needed = tuple(state[keys[0]].shape), tuple(wanted[keys[0]].shape)
        more = f" ({len(keys) - 1} more differ)" if keys[1:] else ""
        raise InputError(f"{keys[0]} has the shape {found}, and the model needs {needed}{more}")


def refuse_partial_resnets(model: nn.Module, state: State, wanted: State) -> None:
    """A ResNet of another depth shares most keys. Weights without statistics are Caffe2's."""
    for name, module in model.named_modules():
        if isinstance(module, ResNet) and has_prefix(state, f"{name}."):
            own = [key for key in wanted if key.startswith(f"{name}.") and ".running_" not in key]
            stages = tuple(f"{name}.{stage}." for stage in module.stage_names)
            extra = [k for k in state if k.startswith(stages) and k.endswith("weight")]
            odd = [key for key in own if key not in state] + [k for k in extra if k not in wanted]
            if odd:
                raise InputError(f"its ResNet is not the one configured; see {abbreviate(odd, 3)}")


def other_names(model: SceneGraphRCNN, checkpoint: dict[str, Any]) -> Iterator[tuple[str, set]]:
    """Each kind of names that both have but differently, and the names that only one has."""
    stored = stored_vocabulary(checkpoint)
    for kind in KINDS:
        theirs, ours = getattr(stored, kind), getattr(model.vocabulary, kind)
        if theirs and ours and theirs != ours:
            yield kind, set(theirs) ^ set(ours)


def prior_tables(model: nn.Module) -> dict[str, PriorTable]:
    """By the key of their tensor."""
    tables = {name: part for name, part in model.named_modules() if isinstance(part, PriorTable)}
    return {f"{name}.{key}": table for name, table in tables.items() for key in table.state_dict()}


def apply_state(model: SceneGraphRCNN, state: State, cfg: CfgNode) -> None:
    own = model.state_dict()
    if unused := [key for key in state if key not in own]:
        logger.info(f"These weights are not used: {name_parts(unused, state)}.")
    _put_in(model, state)
    fill_name_vectors(model, but=state)
    if empty := [table for key, table in prior_tables(model).items() if key not in state]:
        assert model.vocabulary is not None
        if file := cfg.MODEL.ROI_RELATION_HEAD.PRIOR_FILE:
            prior = read_prior(find_file(file), model.vocabulary)
        else:
            logger.info(f"Counting the frequency prior on {abbreviate(cfg.DATASETS.TRAIN)}.")
            graphs = training_graphs(cfg, model.vocabulary)
            prior = count_prior(graphs, model.vocabulary, legacy=cfg.MODEL.LEGACY_BOX_ARITHMETIC)
        for table in empty:
            table.fill(torch.from_numpy(prior))


def name_parts(keys: Collection[str], among: Collection[str]) -> str:
    """The largest modules that consist of `keys` alone."""

    def ancestors(key: str) -> list[str]:
        return [key.rsplit(".", n)[0] for n in range(key.count("."), -1, -1)]

    mixed = {"roi_heads"}.union(*(ancestors(key) for key in set(among) - set(keys)))
    return ", ".join(dict.fromkeys(next(a for a in ancestors(k) if a not in mixed) for k in keys))
