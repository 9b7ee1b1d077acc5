"""Putting weights into a model: leniently to start from them, strictly for everything else."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.modeling import ResNet
from torch import Tensor, nn

from ..analysis.prior import count_prior, read_prior
from ..data.build import training_graphs
from ..errors import InputError, located, some
from ..formats.built_in import find_file
from ..formats.glove import read_word_vectors
from ..model_zoo.timm_resnet import is_timm_name, load_timm_resnet
from ..modeling import SceneGraphRCNN
from ..modeling.layout import relation_backbone_config
from ..modeling.relation.prior import PriorTable
from ..modeling.relation.word_vectors import ClassEmbedding
from ..vocabulary import KINDS, Vocabulary
from .checkpoint_file import read_checkpoint, stored_config, stored_vocabulary
from .name_transfer import NameTransfer

logger = logging.getLogger(__name__)

State = dict[str, Tensor]
_BACKBONES = ("backbone.", "relation_backbone.")
_RELATIONS = ("relation_backbone.", "roi_heads.relation_head.")
_MEANING = (
    ("INPUT", "FORMAT"),
    *(("MODEL", key) for key in ("PIXEL_MEAN", "PIXEL_STD", "LEGACY_BOX_ARITHMETIC")),
)


def load_strictly(model: SceneGraphRCNN, checkpoint: dict[str, Any], cfg: CfgNode) -> None:
    """For resuming and testing. Only a prior that is not trained may be absent: it is counted."""
    for kind, names in _other_names(model, checkpoint):
        differing = some([repr(name) for name in sorted(names)]) or "their order differs"
        raise InputError(f"its {kind} are not the model's: {differing}")
    state = checkpoint["model"]
    counted = {key for key, table in _prior_tables(model).items() if not table.trained}
    _refuse_gaps(model, state, optional=counted)
    # A part of a model can be tested alone, such as its detector. A part of its relation stage
    # gives other numbers than were trained for.
    head, own = model.roi_heads.relation_head, model.state_dict()
    learned = head is not None and head.loss is not None
    if learned and (surplus := [k for k in state if k.startswith(_RELATIONS) and k not in own]):
        raise InputError(f"the configured model has no place for {_parts(surplus, state)}")
    _warn_of_other_input(checkpoint, cfg)
    _apply(model, state, cfg)


def load_whole(model: nn.Module, state: State) -> None:
    """The same for a model that is not ours."""
    _refuse_gaps(model, state)
    own = model.state_dict()
    own.update({key: tensor for key, tensor in state.items() if key in own})
    model.load_state_dict(own)


def _refuse_gaps(model: nn.Module, state: State, optional: Collection[str] = ()) -> None:
    wanted = _wanted(model)
    _refuse_shapes(_misshaped(state, wanted), state, wanted)
    if missing := [key for key in wanted if key not in state and key not in optional]:
        raise InputError(f"{len(missing)} of the model's tensors are missing: {some(missing, 3)}")
    _refuse_partial_resnets(model, state, wanted)


def _warn_of_other_input(checkpoint: dict[str, Any], cfg: CfgNode) -> None:
    """These settings change what the tensors mean, and not their shapes."""
    trained = stored_config(checkpoint)
    for node, key in _MEANING:
        if (theirs := trained.get(node, {}).get(key)) not in (None, cfg[node][key]):
            logger.warning(f"{node}.{key} is {cfg[node][key]}, and was {theirs} in training.")


def start_from(model: SceneGraphRCNN, path: str, cfg: CfgNode) -> None:
    """For a new run. Heads that the weights lack, or have in another size, stay fresh."""
    wanted = _wanted(model)
    state: State = {}
    transfer = None
    if is_timm_name(path):
        part = "relation_backbone" if model.backbone is None else "backbone"
        state = _timm_state(model, part, path, cfg)
    elif path:
        state, transfer = _file_state(model, path, wanted, cfg)
    if model.relation_backbone is not None and not _has(state, "relation_backbone."):
        if name := cfg.MODEL.RELATION_BACKBONE.WEIGHTS:
            state.update(_timm_state(model, "relation_backbone", name, cfg))
        else:
            state.update(_backbone_copy(state, wanted, keep_original=model.backbone is not None))

    with located(path or cfg.MODEL.RELATION_BACKBONE.WEIGHTS):
        if path and not state.keys() & wanted.keys():
            raise InputError(f"none of its tensors belongs to this model: {some(state, 3)}")
        misshaped = _misshaped(state, wanted)
        _refuse_shapes([key for key in misshaped if key.startswith(_BACKBONES)], state, wanted)
        _refuse_partial_resnets(model, state, wanted)
    by_name = {key: state.pop(key) for key in (transfer.axes if transfer else ()) if key in state}
    state = {key: tensor for key, tensor in state.items() if key not in misshaped}
    fresh = [key for key in wanted if key not in state]
    frozen = {name for name, value in model.named_parameters() if not value.requires_grad}
    if random := [key for key in fresh if key in frozen]:
        detector = [key for key in random if not key.startswith(_RELATIONS)]
        if model.freeze_detector and detector:
            raise InputError(
                f"the detector is frozen, and MODEL.WEIGHTS has no {_parts(detector, wanted)} that "
                "fits; train it too, with MODEL.ROI_RELATION_HEAD.FREEZE_DETECTOR False"
            )
        logger.warning(f"These parts are frozen at random values: {_parts(random, wanted)}.")
    _apply(model, state, cfg)
    if file := cfg.MODEL.ROI_RELATION_HEAD.MOTIFS.WORD_VECTORS:
        _fill_word_vectors(model, fresh, find_file(file))
    # A prior that is not trained describes its own training set, so it is counted anew.
    counted = {key for key, table in _prior_tables(model).items() if not table.trained}
    for key in by_name.keys() - counted:
        if transfer and transfer.copy(key, by_name[key], wanted[key]):
            fresh.remove(key)
    if carried := [key for key in by_name if key not in fresh]:
        logger.info(
            f"These keep the weights of the names that {path} shares: {_parts(carried, wanted)}."
        )
    if fresh:
        logger.info(f"These parts start fresh: {_parts(fresh, wanted)}.")


def _fill_word_vectors(model: SceneGraphRCNN, fresh: list[str], path: Path) -> None:
    assert model.vocabulary is not None
    names = model.vocabulary.objects
    embeddings = [
        part
        for name, part in model.named_modules()
        if isinstance(part, ClassEmbedding) and f"{name}.weight" in fresh
    ]
    if not embeddings:
        logger.warning(f"{path} is unused: the model has no fresh class embedding.")
        return
    words = {word for part in embeddings for row in part.words(names) for word in row}
    vectors = read_word_vectors(path, words, embeddings[0].embedding_dim)
    if unknown := max(part.fill_words(names, vectors) for part in embeddings):
        logger.warning(f"{path} has no vector for {some(unknown)}; those start at random.")


def _wanted(model: nn.Module) -> State:
    # Batch norm's step count plays no part at a fixed momentum, and frozen norms have none.
    return {k: v for k, v in model.state_dict().items() if not k.endswith("num_batches_tracked")}


def _has(state: State, prefix: str) -> bool:
    return any(key.startswith(prefix) for key in state)


def _misshaped(state: State, wanted: State) -> list[str]:
    return [key for key in wanted if key in state and state[key].shape != wanted[key].shape]


def _refuse_shapes(keys: list[str], state: State, wanted: State) -> None:
    if keys:
        found, needed = tuple(state[keys[0]].shape), tuple(wanted[keys[0]].shape)
        more = f" ({len(keys) - 1} more differ)" if keys[1:] else ""
        raise InputError(f"{keys[0]} has the shape {found}, and the model needs {needed}{more}")


def _refuse_partial_resnets(model: nn.Module, state: State, wanted: State) -> None:
    """A ResNet of another depth shares most keys. Weights without statistics are Caffe2's."""
    for name, module in model.named_modules():
        if isinstance(module, ResNet) and _has(state, f"{name}."):
            own = [key for key in wanted if key.startswith(f"{name}.") and ".running_" not in key]
            stages = tuple(f"{name}.{stage}." for stage in module.stage_names)
            extra = [k for k in state if k.startswith(stages) and k.endswith("weight")]
            odd = [key for key in own if key not in state] + [k for k in extra if k not in wanted]
            if odd:
                raise InputError(f"its ResNet is not the one configured; see {some(odd, 3)}")


def _file_state(
    model: SceneGraphRCNN, path: str, wanted: State, cfg: CfgNode
) -> tuple[State, NameTransfer]:
    checkpoint = read_checkpoint(path)
    state = checkpoint["model"]
    if checkpoint.get("matching_heuristics"):  # an ImageNet backbone, under names of its own
        second = model.backbone is not None
        targets = {k: v for k, v in wanted.items() if not (second and k.startswith(_BACKBONES[1]))}
        caffe2 = checkpoint.get("__author__") == "Caffe2"
        state = align_and_update_state_dicts(targets, state, c2_conversion=caffe2)
    if model.freeze_detector and not stored_vocabulary(checkpoint).objects:
        logger.info(f"{path} has no class names: its classes are taken to be the data's, in order.")
    theirs, ours = stored_vocabulary(checkpoint), model.vocabulary or Vocabulary()
    kinds = [kind for kind, _ in _other_names(model, checkpoint)]
    return state, NameTransfer(cfg, theirs, ours, kinds)


def _other_names(model: SceneGraphRCNN, checkpoint: dict[str, Any]) -> Iterator[tuple[str, set]]:
    """Each kind of names that both have but differently, and the names that only one has."""
    stored = stored_vocabulary(checkpoint)
    for kind in KINDS:
        theirs, ours = getattr(stored, kind), getattr(model.vocabulary, kind)
        if theirs and ours and theirs != ours:
            yield kind, set(theirs) ^ set(ours)


def _timm_state(model: SceneGraphRCNN, part: str, name: str, cfg: CfgNode) -> State:
    if not is_timm_name(name):
        raise InputError(f'{name}: expected a name like "timm/resnet18.a1_in1k", or its folder')
    resnets = [
        key
        for key, module in model.named_modules()
        if key.partition(".")[0] == part and isinstance(module, ResNet)
    ]
    if not resnets:
        raise InputError(f"{name} is for a ResNet backbone, and this model has none")
    own = cfg if part == "backbone" else relation_backbone_config(cfg)
    has_res5_head = part == "backbone" and hasattr(model.roi_heads, "res5")
    return {
        f"{'roi_heads' if has_res5_head and key.startswith('res5.') else resnets[0]}.{key}": tensor
        for key, tensor in load_timm_resnet(name, own).items()
    }


def _backbone_copy(state: State, wanted: State, keep_original: bool) -> State:
    """The detector's backbone under the relation backbone's keys, if the two are alike."""
    copy = {f"relation_{key}": v for key, v in state.items() if key.startswith("backbone.")}
    convolutions = [k for k in wanted if k.startswith("relation_backbone.") and ".conv" in k]
    missing = [key for key in convolutions if key not in copy and key.endswith("weight")]
    if not copy or (keep_original and (missing or _misshaped(copy, wanted))):
        return {}
    logger.info("The relation backbone starts as a copy of the detector's.")
    return copy


def _prior_tables(model: nn.Module) -> dict[str, PriorTable]:
    """By the key of their tensor."""
    tables = {name: part for name, part in model.named_modules() if isinstance(part, PriorTable)}
    return {f"{name}.{key}": table for name, table in tables.items() for key in table.state_dict()}


def _apply(model: SceneGraphRCNN, state: State, cfg: CfgNode) -> None:
    own = model.state_dict()
    if unused := [key for key in state if key not in own]:
        logger.info(f"These weights are not used: {_parts(unused, state)}.")
    # The state_dict's version tags keep norm layers from treating the tensors as an old format.
    own.update({key: tensor for key, tensor in state.items() if key in own})
    model.load_state_dict(own)
    if empty := [table for key, table in _prior_tables(model).items() if key not in state]:
        assert model.vocabulary is not None
        if file := cfg.MODEL.ROI_RELATION_HEAD.PRIOR_FILE:
            prior = read_prior(find_file(file), model.vocabulary)
        else:
            logger.info(f"Counting the frequency prior on {some(cfg.DATASETS.TRAIN)}.")
            graphs = training_graphs(cfg, model.vocabulary)
            prior = count_prior(graphs, model.vocabulary, legacy=cfg.MODEL.LEGACY_BOX_ARITHMETIC)
        for table in empty:
            table.fill(torch.from_numpy(prior))


def _parts(keys: Collection[str], among: Collection[str]) -> str:
    """The largest modules that consist of `keys` alone."""

    def ancestors(key: str) -> list[str]:
        return [key.rsplit(".", n)[0] for n in range(key.count("."), -1, -1)]

    mixed = {"roi_heads"}.union(*(ancestors(key) for key in set(among) - set(keys)))
    return ", ".join(dict.fromkeys(next(a for a in ancestors(k) if a not in mixed) for k in keys))
