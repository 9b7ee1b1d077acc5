"""Writing a model as ONNX, and checking the file against the model."""

import io
import json
import warnings
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..modeling import SceneGraphRCNN, SceneGraphROIHeads
from ..modeling.relation.predictor import predictor_class
from ..utils.errors import InputError
from ..utils.outputs import atomic_write
from .onnx_graphs import RelationGraph, WholeModelGraph

OPSET = 18  # aligned ROIAlign needs 16, and a scatter that takes the least 18
FORMAT = "sgg_d2.onnx"
VERSION = 1


def check_exportable(cfg: CfgNode, whole: bool) -> None:
    """Raise an InputError unless the relation stage, or the `whole` model, can be exported."""
    model = cfg.MODEL
    if not model.RELATION_ON:
        raise InputError(f"{model.WEIGHTS} has no relation head")
    if not predictor_class(cfg).exports_to_onnx:
        raise InputError(f"{model.ROI_RELATION_HEAD.NAME} cannot be exported to ONNX")
    node = model.DETECTION_FILTER
    stock_filter = node.NAME == "per_class" and not (node.MIN_DETECTIONS or node.IGNORE_REGRESSION)
    stock_heads = SceneGraphROIHeads.__name__ == model.ROI_HEADS.NAME
    if whole and not (stock_heads and stock_filter and not model.LEGACY_BOX_ARITHMETIC):
        raise InputError(
            "--whole needs a model with a stock FPN detector: SceneGraphROIHeads, with neither "
            "MODEL.LEGACY_BOX_ARITHMETIC nor a changed MODEL.DETECTION_FILTER"
        )


def _example(graph: RelationGraph, height: int, width: int, count: int) -> tuple[Tensor, ...]:
    """Return random inputs for the graph: an image or its size, and `count` labelled boxes."""
    rng = torch.Generator().manual_seed(count)
    image = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=rng)
    corners = torch.rand(count, 2, 2, generator=rng) * 0.4 + torch.tensor([[0.0], [0.5]])
    return (
        image if graph.reads_pixels else torch.tensor([height, width]),
        (corners * torch.tensor([width, height])).view(count, 4),
        torch.randint(graph.model.roi_heads.num_classes, (count,), generator=rng),
        torch.rand(count, generator=rng) * 0.5 + 0.5,
    )[: len(graph.inputs)]


def export_onnx(model: SceneGraphRCNN, cfg: CfgNode, path: Path, whole: bool = False) -> None:
    """Write a model that is on the CPU as ONNX, if the file computes what the model does.

    Args:
        whole: Include the detector. Otherwise the file takes labelled boxes.
    """
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError:
        raise InputError('to export ONNX, run: pip install "sgg_d2[onnx]"') from None
    check_exportable(cfg, whole)
    reads_pixels = predictor_class(cfg).reads_pixels(cfg)
    graph = (WholeModelGraph(model) if whole else RelationGraph(model, reads_pixels)).eval()
    axes = {name: {0: "R" if "triplet" in name else "N"} for name in graph.inputs + graph.outputs}
    axes.update(image={0: "height", 1: "width"}, image_size={})
    content = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's guesses; the check below finds real faults
        torch.onnx.export(
            graph,
            _example(graph, 160, 224, 5),
            content,  # type: ignore[arg-type]
            input_names=graph.inputs,
            output_names=graph.outputs,
            dynamic_axes={name: axes[name] for name in graph.inputs + graph.outputs},
            opset_version=OPSET,
            dynamo=False,  # the newer exporter cannot follow shapes that depend on data
        )
    exported = onnx.load_from_string(content.getvalue())
    assert model.vocabulary is not None
    metadata = {"format": FORMAT, "version": VERSION, **model.vocabulary.to_dict()}
    metadata.update(min_size=cfg.INPUT.MIN_SIZE_TEST, max_size=cfg.INPUT.MAX_SIZE_TEST)
    onnx.helper.set_model_props(exported, {"sgg_d2": json.dumps(metadata)})
    data = exported.SerializeToString()
    _verify(graph, data)
    with atomic_write(path) as file:
        file.write(data)


def _verify(graph: RelationGraph, data: bytes) -> None:
    """Raise unless the export gives the graph's scores.

    The trial has other sizes than the traced ones, to find a count that a predictor has fixed.
    """
    import onnxruntime

    example = _example(graph, 200, 130, 8)
    with torch.no_grad():
        expected = graph(*example)[graph.outputs.index("triplet_scores")].numpy()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        given = dict(zip(graph.inputs, example))
        feed = {x.name: given[x.name].numpy() for x in session.get_inputs()}
        (actual,) = session.run(["triplet_scores"], feed)
    except Exception as error:  # ONNX Runtime's errors have no useful base class
        cause = str(error).partition("\n")[0]
        raise InputError(f"the export does not run in ONNX Runtime: {cause}") from None
    count = min(len(actual), len(expected))  # the last may fall on either side of the lowest score
    agree = np.allclose(actual[:count], expected[:count], rtol=0, atol=1e-3)
    if not agree or abs(len(actual) - len(expected)) > 1:
        raise InputError("the export gives other scores than the model, so it was not written")
