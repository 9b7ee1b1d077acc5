"""The weights that a new run starts from."""

import logging
from pathlib import Path

from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from detectron2.modeling import ResNet

from ..datasets.builtin import find_file
from ..formats.glove import read_word_vectors
from ..modeling import SceneGraphRCNN
from ..modeling.label_embeddings import ClassEmbedding
from ..modeling.layout import relation_backbone_config
from ..utils.errors import InputError, abbreviate, located
from ..vocabulary import Vocabulary
from .name_transfer import NameTransfer
from .reading import read_checkpoint, stored_vocabulary
from .timm import is_timm_name, load_timm_resnet
from .weights import (
    RELATION_PARTS,
    State,
    apply_state,
    has_prefix,
    misshaped_keys,
    name_parts,
    other_names,
    prior_tables,
    refuse_partial_resnets,
    refuse_shapes,
    training_counts,
    wanted_tensors,
)

logger = logging.getLogger(__name__)

_BACKBONES = ("backbone.", "relation_backbone.")


def start_from(model: SceneGraphRCNN, path: str, cfg: CfgNode) -> None:
    """For a new run. Heads that the weights lack, or have in another size, stay fresh."""
    wanted = wanted_tensors(model)
    state: State = {}
    transfer = None
    if is_timm_name(path):
        part = "relation_backbone" if model.backbone is None else "backbone"
        state = _timm_state(model, part, path, cfg)
    elif path:
        state, transfer = _file_state(model, path, wanted, cfg)
    if model.relation_backbone is not None and not has_prefix(state, "relation_backbone."):
        if name := cfg.MODEL.RELATION_BACKBONE.WEIGHTS:
            state.update(_timm_state(model, "relation_backbone", name, cfg))
        else:
            state.update(_backbone_copy(state, wanted, keep_original=model.backbone is not None))

    with located(path or cfg.MODEL.RELATION_BACKBONE.WEIGHTS):
        if path and not state.keys() & wanted.keys():
            raise InputError(f"none of its tensors belongs to this model: {abbreviate(state, 3)}")
        misshaped = misshaped_keys(state, wanted)
        refuse_shapes([key for key in misshaped if key.startswith(_BACKBONES)], state, wanted)
        refuse_partial_resnets(model, state, wanted)
    by_name = {key: state.pop(key) for key in (transfer.axes if transfer else ()) if key in state}
    state = {key: tensor for key, tensor in state.items() if key not in misshaped}
    fresh = [key for key in wanted if key not in state]
    frozen = {name for name, value in model.named_parameters() if not value.requires_grad}
    if random := [key for key in fresh if key in frozen]:
        detector = [key for key in random if not key.startswith(RELATION_PARTS)]
        if model.freeze_detector and detector:
            raise InputError(
                f"the detector is frozen, and MODEL.WEIGHTS has no {name_parts(detector, wanted)} "
                "that fits; train it too, with MODEL.ROI_RELATION_HEAD.FREEZE_DETECTOR False"
            )
        logger.warning(f"These parts are frozen at random values: {name_parts(random, wanted)}.")
    apply_state(model, state, cfg)
    if model.roi_heads.relation_head is not None and cfg.DATASETS.TRAIN:
        model.roi_heads.relation_head.predicate_counts = training_counts(model, cfg)
    if file := cfg.MODEL.ROI_RELATION_HEAD.MOTIFS.WORD_VECTORS:
        _fill_word_vectors(model, fresh, find_file(file))
    # A prior that is not trained describes its own training set, so it is counted anew.
    counted = {key for key, table in prior_tables(model).items() if not table.trained}
    for key in by_name.keys() - counted:
        if transfer and transfer.copy(key, by_name[key], wanted[key]):
            fresh.remove(key)
    if carried := [key for key in by_name if key not in fresh]:
        parts = name_parts(carried, wanted)
        logger.info(f"These keep the weights of the names that {path} shares: {parts}.")
    if fresh:
        logger.info(f"These parts start fresh: {name_parts(fresh, wanted)}.")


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
        logger.warning(f"{path} has no vector for {abbreviate(unknown)}; those start at random.")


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
    kinds = [kind for kind, _ in other_names(model, checkpoint)]
    return state, NameTransfer(cfg, theirs, ours, kinds)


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
    if not copy or (keep_original and (missing or misshaped_keys(copy, wanted))):
        return {}
    logger.info("The relation backbone starts as a copy of the detector's.")
    return copy
