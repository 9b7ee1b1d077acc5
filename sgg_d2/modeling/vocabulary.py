"""Deciding a model's vocabulary, and with it the sizes of its layers."""

from collections.abc import Sequence
from functools import reduce

from detectron2.config import CfgNode

from ..data.catalog import load_dataset
from ..modeling.layout import model_layout
from ..utils.errors import InputError, abbreviate
from ..vocabulary import Vocabulary
from .reading import read_checkpoint, stored_vocabulary
from .timm import is_timm_name


def predicted_kinds(cfg: CfgNode) -> list[str]:
    on = {
        "objects": True,
        "predicates": cfg.MODEL.RELATION_ON,
        "attributes": cfg.MODEL.ATTRIBUTE_ON,
    }
    return [kind for kind, predicted in on.items() if predicted]


def model_vocabulary(cfg: CfgNode, *, testing: bool = False) -> Vocabulary:
    """The names in the training sets, of the kinds that the model predicts.

    Those in MODEL.WEIGHTS win wherever its tensors depend on their order: in testing, for a
    frozen detector, and where the data has the same names.
    """
    weights = cfg.MODEL.WEIGHTS
    has_file = weights and not is_timm_name(weights)
    stored = stored_vocabulary(read_checkpoint(weights)) if has_file else Vocabulary()
    sources = cfg.DATASETS.TRAIN or cfg.DATASETS.TEST

    names, codes = {}, dict(stored.codes)
    for kind in predicted_kinds(cfg):
        theirs = getattr(stored, kind)
        if testing and theirs:  # the training set need not exist any more
            names[kind] = theirs
            if kind == "objects" and model_layout(cfg).any_classes:
                names[kind] = (*theirs, *_classes_only_tested(cfg, theirs))
            continue
        vocabularies = (load_dataset(name).vocabulary for name in sources)
        united = reduce(Vocabulary.union, vocabularies, Vocabulary())
        ours = getattr(united, kind)
        codes.update(united.codes)
        if kind == "objects" and ours and not testing:
            ours = (*ours, *_classes_only_tested(cfg, ours))
        if not ours:
            where = abbreviate(sources) or "DATASETS.TRAIN, which is empty"
            raise InputError(f"the model predicts {kind}, and none are named in {where}")
        frozen = bool(theirs) and kind != "predicates" and model_layout(cfg).frozen_detector
        if frozen and (new := [repr(name) for name in ours if name not in theirs]):
            raise InputError(
                f"{weights}: the frozen detector lacks the {kind} {abbreviate(new)}; train it too, "
                "with MODEL.ROI_RELATION_HEAD.FREEZE_DETECTOR False"
            )
        names[kind] = theirs if frozen or set(theirs) == set(ours) else ours
    return Vocabulary(**names, codes=codes)


def _classes_only_tested(cfg: CfgNode, known: Sequence[str]) -> list[str]:
    """Those that a test will give the model.

    A model that learns each class takes them only from a file without a vocabulary of its own.
    """
    layout = model_layout(cfg)
    gets_labels = not layout.detector and {"predcls", "forced"} & {*cfg.TEST.RELATION_MODES}
    if not (layout.any_classes or gets_labels):
        return []
    tests = list(map(load_dataset, cfg.DATASETS.TEST))
    tests = [x for x in tests if layout.any_classes or not x.declares_vocabulary]
    return sorted({name for x in tests for name in x.vocabulary.objects} - {*known})


def with_class_counts(cfg: CfgNode, vocabulary: Vocabulary) -> CfgNode:
    """A frozen copy of `cfg` whose counts are those of `vocabulary`."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(vocabulary.objects)
    cfg.MODEL.ROI_RELATION_HEAD.NUM_PREDICATES = len(vocabulary.predicates)
    cfg.MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES = len(vocabulary.attributes)
    cfg.freeze()
    return cfg
