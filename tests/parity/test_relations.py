"""Freq, Freq+Overlap and RelDN against the reference, through the product's key conversion."""

import json

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from helpers import FIXTURES
from parity_cases import assert_close, cases, generate_tensor, load_case

from sgg_d2 import add_sgg_config
from sgg_d2.analysis.prior import from_paper_layout
from sgg_d2.model_zoo.reference import convert_reference_tensors
from sgg_d2.modeling import PairBatch, PredictorOutput, RelationHead
from sgg_d2.modeling.detections import complete_detections
from sgg_d2.modeling.relation.losses import balanced_loss
from sgg_d2.modeling.relation.predictors.reldn import spatial_features
from sgg_d2.modeling.relation.prior import PriorTable
from sgg_d2.modeling.relation.sampling import BalancedSampler
from sgg_d2.structures import Relations

PREDICTORS = {"freq": "Freq", "reldn": "RelDN"}
PREFIX = "roi_heads.relation_head."
ALL = cases("relations", lambda config: config["head"] in PREDICTORS)
RELDN = cases("relations", lambda config: config["head"] == "reldn")
PLAIN_TRAINING = cases("relations", lambda config: config["head"] in ("imp", "msdn"))
LEVELS = ("p2", "p3", "p4", "p5")


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def build_head(config, ranking="constrained"):
    cfg = get_cfg()
    add_sgg_config(cfg)
    cfg.MODEL.LEGACY_BOX_ARITHMETIC = True
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = config["object_classes"] - 1
    cfg.TEST.TRIPLETS_PER_IMAGE = config["triplets_per_image"]
    node = cfg.MODEL.ROI_RELATION_HEAD
    node.NAME, node.RANKING, node.IN_FEATURES = PREDICTORS[config["head"]], ranking, list(LEVELS)
    node.NUM_PREDICATES = config["predicate_classes"] - 1
    node.OVERLAP_FILTER, node.USE_BIAS = config["overlap_filter"], config.get("use_bias", False)
    node.FC_DIM = config.get("feature_dim", 0)
    node.POOLER_RESOLUTION = config.get("pool_size", 0)
    node.POOLER_SAMPLING_RATIO = config.get("sampling_ratio", 0)
    channels = config.get("fpn_channels")
    shapes = {name: ShapeSpec(channels=channels, stride=2 ** int(name[1])) for name in LEVELS}
    return RelationHead(cfg, shapes)


def convert(tensors):
    converted, unused = convert_reference_tensors(tensors)
    assert not unused
    return {key.removeprefix(PREFIX): tensor for key, tensor in converted.items()}


class Case:
    """A fixture in our conventions: ids from 0, background last."""

    def __init__(self, folder):
        self.manifest, self.arrays = load_case(folder)
        self.config = self.manifest["config"]
        self.classes = self.config["object_classes"] - 1
        self.predicates = self.config["predicate_classes"] - 1
        self.size = tuple(self["in/image_size_wh"].tolist())[::-1]
        self.features = {n: self[f"in/{n}"][None] for n in LEVELS if f"in/{n}" in self.arrays}
        self.prior = torch.from_numpy(from_paper_layout(self["in/prior"].numpy()))
        boxes, labels = Boxes(self["in/gt_boxes"]), self["in/gt_labels"].long() - 1
        self.truth = Instances(self.size, gt_boxes=boxes, gt_classes=labels)
        self.relations = Relations.from_triplets(self.triplets("in/gt_triplets"))

    def __getitem__(self, name):
        return self.arrays[name]

    def triplets(self, name):
        return self[name].long() - torch.tensor([0, 0, 1])

    def logits(self, name):
        return self[name].roll(-1, 1)

    def ids(self, name, count):
        return (self[name].long() - 1) % (count + 1)

    def head(self, ranking="constrained"):
        head = build_head(self.config, ranking)
        if tensors := self.manifest["tensors"]:
            head.load_state_dict(convert({k: generate_tensor(k, v) for k, v in tensors.items()}))
        else:
            head.predictor.prior.fill(self.prior)
        return head.eval()

    def objects(self, mode):
        given = Instances(self.size, pred_boxes=self.truth.gt_boxes)
        if mode == "sgdet":
            given = Instances(self.size, pred_boxes=Boxes(self["in/det_boxes"]))
            given.pred_classes, given.scores = (
                self["in/det_labels"].long() - 1,
                self["in/det_scores"],
            )
        elif mode == "sgcls":
            given.scores, given.pred_classes = self["in/gt_probs"][:, 1:].max(dim=1)
        else:
            given.pred_classes = self.truth.gt_classes
        return complete_detections(given, self.classes)

    def modes(self):
        return [mode for mode in ("sgdet", "sgcls", "predcls") if mode in self.manifest["groups"]]


def test_there_are_cases():
    assert ALL


@each(ALL)
def test_pairs_and_logits(folder):
    case = Case(folder)
    head = case.head()
    for mode in case.modes():
        objects = case.objects(mode)
        pairs = head.proposer(objects)
        assert pairs.tolist() == case[f"{mode}/pairs"].tolist()
        logits = head.predict(case.features, [objects], [pairs]).logits
        if f"{mode}/probs" in case.arrays:
            assert_close(head.predictor.probabilities(logits), case.logits(f"{mode}/probs"))
        else:
            assert_close(logits, case.logits(f"{mode}/logits"))


@each(ALL)
@pytest.mark.parametrize("ranking", ["constrained", "top2"])
def test_ranking(folder, ranking):
    case = Case(folder)
    head = case.head(ranking)
    for mode in case.modes():
        (relations,) = head(case.features, [case.objects(mode)])
        assert relations.triplets.tolist() == case.triplets(f"{mode}/{ranking}_triplets").tolist()
        assert_close(relations.scores, case[f"{mode}/{ranking}_scores"])
        assert len(relations.pairs.unique(dim=0)) == len(relations.pairs)
        if (name := f"{mode}/{ranking}_features") in case.arrays:
            assert_close(relations.features[relations.triplet_pairs, :32], case[name])


@each(RELDN)
def test_forced_pairs(folder):
    case = Case(folder)
    pairs = case.relations.triplets[:, :2]
    assert pairs.tolist() == case["forced/pairs"].tolist()
    (relations,) = case.head()(case.features, [case.objects("predcls")], [pairs])
    assert sorted(relations.triplets[:, :2].tolist()) == sorted(pairs.tolist())
    rows = [relations.pairs.tolist().index(pair) for pair in pairs.tolist()]
    assert_close(relations.probs[rows], case.logits("forced/logits").softmax(dim=1))
    logits = case.head().predict(case.features, [case.objects("predcls")], [pairs]).logits
    assert_close(logits, case.logits("forced/logits"))


@each(RELDN)
def test_reldn_intermediate_values(folder):
    case = Case(folder)
    head = case.head()
    maps = list(case.features.values())
    batch = PairBatch([case.objects("sgdet")], [case["sgdet/pairs"].long()], maps, head.pooler)
    assert_close(batch.pooled_boxes.flatten(1), case["sgdet/pooled_boxes"])
    assert_close(head.predictor.object_features(batch.pooled_boxes), case["sgdet/f"])
    assert_close(head.predictor.subject_features(batch.pooled_boxes), case["sgdet/g"])
    unions, rows = batch.pooled_unions
    assert len(unions) <= len(rows) // 2
    assert_close(head.predictor.union_features(unions)[rows], case["sgdet/u"])
    assert_close(spatial_features(batch, legacy=True), case["sgdet/psi"])


@each(RELDN + PLAIN_TRAINING)
def test_fresh_tables(folder):
    case = Case(folder)
    if case.config["head"] == "reldn":
        table = build_head(case.config).predictor.semantic
    else:
        table = PriorTable(case.classes, case.predicates, trained=True, log=True)
    table.fill(case.prior)
    (expected,) = convert(
        {"relation_head.freq_bias.obj_baseline.weight": case["init/table"]}
    ).values()
    assert_close(table.values, expected)


@each(RELDN)
def test_reldn_samples(folder):
    case = Case(folder)
    head = case.head().train()
    sample = head.sampler(case.objects("sgdet"), case.truth, case.relations, head.proposer)
    logits = head.predict(case.features, [sample.objects], [sample.pairs]).logits
    # The sample keeps only the boxes that it uses, so its indices are not the fixture's.
    same = (sample.objects.pred_boxes.tensor[:, None] == case["train/node_boxes"]).all(dim=2)
    nodes = same.byte().argmax(dim=1)
    assert same.any(dim=1).all()
    assert sample.objects.pred_classes.tolist() == (case["train/node_labels"][nodes] - 1).tolist()
    pairs = nodes[sample.pairs]
    for name, rows in zip(("cls", "sbj", "obj"), (sample.classified, *sample.sides)):
        rows = rows[(pairs[rows, 0] * 10_000 + pairs[rows, 1]).argsort()]
        assert pairs[rows].tolist() == case[f"train/{name}_pairs"].tolist()
        assert torch.equal(sample.targets[rows], case.ids(f"train/{name}_targets", case.predicates))
        assert_close(logits[rows], case.logits(f"train/{name}_logits"))
        if name != "cls":
            partners = sample.matched_classes[rows, 1 if name == "sbj" else 0]
            assert torch.equal(partners, case.ids(f"train/{name}_partner_class", case.classes))


@each(RELDN)
def test_reldn_losses_and_gradients(folder):
    case = Case(folder)
    head = case.head().train()
    losses = head.losses(case.features, [case.objects("sgdet")], [case.truth], [case.relations])
    expected = dict(case.manifest["train_losses"])
    assert expected.pop("loss_obj_classifier") == 0  # RelDN has none
    assert {k: v.item() for k, v in losses.items()} == pytest.approx(expected, abs=2e-4)

    sum(losses.values()).backward()
    parameters = dict(head.named_parameters())
    for key, norm in case.manifest["train_gradient_norms"].items():
        (ours,) = convert({key: torch.zeros(case.manifest["tensors"][key]["shape"])})
        assert abs(parameters.pop(ours).grad.norm().item() - norm) <= 2e-3 * norm + 2e-6, key
    assert not parameters


@each(PLAIN_TRAINING)
def test_default_sampler_and_loss(folder):
    """What a new predictor gets for free, on the logits of heads that use it."""
    case = Case(folder)
    sampler = BalancedSampler(case.classes, case.predicates, legacy=True)
    sample = sampler(case.objects("sgdet"), case.truth, case.relations, None)
    assert sample.pairs.tolist() == case["train/pairs"].tolist()
    assert torch.equal(sample.targets, case.ids("train/pair_targets", case.predicates))
    assert torch.equal(sample.object_targets, case.ids("train/object_targets", case.classes))
    output = PredictorOutput(case.logits("train/logits"), None, case.logits("train/object_logits"))
    losses = {k: v.item() for k, v in balanced_loss(output, [sample]).items()}
    assert losses == pytest.approx(case.manifest["train_losses"], abs=2e-4)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("keys/relations/*reldn.json")), ids=lambda path: path.stem
)
def test_full_size_keys(path):
    shapes = json.loads(path.read_text())["tensors"]
    rows, predicates = shapes["relation_head.rel_predictor.freq_bias.obj_baseline.weight"]
    config = {"object_classes": round(rows**0.5), "predicate_classes": predicates, "head": "reldn"}
    config.update(overlap_filter=True, triplets_per_image=100)
    config.update(fpn_channels=256, feature_dim=1024, pool_size=7, sampling_ratio=2)
    with torch.device("meta"):
        ours = build_head(config).state_dict()
        theirs = convert({f"module.{key}": torch.empty(shape) for key, shape in shapes.items()})
    assert {k: v.shape for k, v in theirs.items()} == {k: v.shape for k, v in ours.items()}
