"""What must hold on any device. test_devices.py runs each on CUDA and on mock_device.py."""

import numpy as np
import torch
from detector_cases import import_case
from detector_cases import overrides as run_overrides
from detectron2.utils.events import EventStorage
from parity_cases import assert_close, cases, load_case
from relation_cases import Case
from tiny_models import random_input, tiny_config, tiny_model

from sgg_d2 import FeatureExtractor, open_dataset
from sgg_d2.engine.run import run_quietly


def on_the_mock(check, *arguments):
    import mock_device

    with mock_device.running() as device:
        check(device.type, *arguments)


def relation_parity(device):
    folders = cases("relations", lambda config: True)
    for case in map(Case, folders):
        head, maps = case.head().to(device), {k: x.to(device) for k, x in case.features.items()}
        for mode in case.modes():
            with torch.no_grad():
                relations = head(maps, [case.objects(mode).to(device)], mode=mode)[0]["relations"]
            assert relations.scores.device.type == device
            expected = case.triplets(f"{mode}/constrained_triplets")
            assert relations.triplets.tolist() == expected.tolist()
            assert_close(relations.scores.cpu(), case[f"{mode}/constrained_scores"])
    assert folders


def detector_parity(device, folder):
    """Each detector's first run."""
    folders = cases("detector", lambda config: True)
    for number, (manifest, arrays) in enumerate(map(load_case, folders)):
        (own := folder / str(number)).mkdir()
        run, changes = next(x for x in manifest["runs"].items() if not x[1].get("given_boxes"))
        settings = [*run_overrides(changes), "MODEL.DEVICE", device]
        extractor = FeatureExtractor.from_pretrained(import_case(manifest, own), settings)
        graph = extractor(arrays["image"].numpy())
        assert extractor.model.device.type == device
        assert graph.labels.tolist() == (arrays[f"{run}.labels"] - 1).tolist()
        assert_close(torch.tensor(graph.boxes), arrays[f"{run}.boxes"], 0.01)
        assert_close(torch.tensor(graph.features), arrays[f"{run}.features"], 5e-4)
    assert folders


def training(device, settings):
    """A run's checkpoint gives the same boxes and scores on the CPU."""
    cfg = tiny_config(*settings, {"MODEL.DEVICE": device})
    run_quietly(cfg)
    file = f"{cfg.OUTPUT_DIR}/inference/test/predcls/predictions.jsonl"
    theirs = list(open_dataset(file))
    again = {"MODEL.DEVICE": "cpu", "TEST.RELATION_MODES": "predcls"}
    run_quietly(tiny_config(*settings, again), eval_only=True)
    for ours, other in zip(open_dataset(file), theirs, strict=True):
        assert len(ours.predicates) and ours.boxes.tolist() == other.boxes.tolist()
        np.testing.assert_allclose(ours.triplet_scores, other.triplet_scores, atol=1e-3)


def mixing(device):
    return torch.ones(2, device=device) + torch.ones(2)


def reading(device):
    return torch.ones(2, device=device).numpy()


def waits_in_a_step(device, settings):
    """A training step on 16 images waits for the mock device no more often than one on 2."""
    import mock_device

    counts = []
    model = tiny_model(*settings).to(device).train()
    model.roi_heads.relation_head.predicate_counts = [1] * len(model.vocabulary.predicates)
    for size in (2, 2, 16):  # the first fills caches
        batch = [random_input(5) for _ in range(size)]
        mock_device.waits.clear()
        with EventStorage():
            sum(model(batch).values()).backward()
        counts.append(mock_device.waits.total())
    assert 0 < counts[2] <= counts[1] < 25, counts
