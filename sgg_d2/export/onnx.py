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
from ..modeling.layout import model_layout
from ..modeling.relation.predictor import predictor_class
from ..utils.errors import InputError
from ..utils.files import atomic_write
from .onnx_graphs import RelationStage, WholeModel

OPSET = 18  # aligned ROIAlign needs 16, and a scatter that takes the least 18
FORMAT, VERSION = "sgg_d2.onnx", 1


def check_exportable(cfg: CfgNode, whole: bool) -> None:
    model, layout = cfg.MODEL, model_layout(cfg)
    if not model.RELATION_ON:
        raise InputError(f"{model.WEIGHTS} has no relation head")
    if not predictor_class(cfg).exports_to_onnx:
        raise InputError(f"{model.ROI_RELATION_HEAD.NAME} cannot be exported to ONNX")
    own = model.DETECTION_FILTER
    stock = own.NAME == "per_class" and not (own.MIN_DETECTIONS or own.IGNORE_REGRESSION)
    fpn = layout.detector and SceneGraphROIHeads.__name__ == model.ROI_HEADS.NAME
    if whole and not (fpn and stock and not model.LEGACY_BOX_ARITHMETIC):
        raise InputError(
            "--whole needs a model with a stock FPN detector: SceneGraphROIHeads, with neither "
            "MODEL.LEGACY_BOX_ARITHMETIC nor a changed MODEL.DETECTION_FILTER"
        )


def _example(graph: RelationStage, height: int, width: int, count: int) -> tuple[Tensor, ...]:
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
    """`model` is on the CPU. The file is written only if it computes what the model does."""
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError:
        raise InputError('to export ONNX, run: pip install "sgg_d2[onnx]"') from None
    check_exportable(cfg, whole)
    reads_pixels = predictor_class(cfg).reads_pixels(cfg)
    graph = (WholeModel(model) if whole else RelationStage(model, reads_pixels)).eval()
    axes = {name: {0: "R" if "triplet" in name else "N"} for name in graph.inputs + graph.outputs}
    axes.update(image={0: "height", 1: "width"}, image_size={})
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's guesses; the check below finds real faults
        torch.onnx.export(
            graph,
            _example(graph, 160, 224, 5),
            content := io.BytesIO(),  # type: ignore[arg-type]
            input_names=graph.inputs,
            output_names=graph.outputs,
            dynamic_axes={name: axes[name] for name in graph.inputs + graph.outputs},
            opset_version=OPSET,
            dynamo=False,  # the newer exporter cannot follow shapes that depend on data
        )
    exported = onnx.load_from_string(content.getvalue())
    assert model.vocabulary is not None
    about = {"format": FORMAT, "version": VERSION, **model.vocabulary.to_dict()}
    about.update(min_size=cfg.INPUT.MIN_SIZE_TEST, max_size=cfg.INPUT.MAX_SIZE_TEST)
    onnx.helper.set_model_props(exported, {"sgg_d2": json.dumps(about)})
    _verify(graph, data := exported.SerializeToString())
    with atomic_write(path) as file:
        file.write(data)


def _verify(graph: RelationStage, data: bytes) -> None:
    """At other sizes than the traced ones, which finds a count that a predictor has fixed."""
    import onnxruntime

    example = _example(graph, 200, 130, 8)
    with torch.no_grad():
        wanted = graph(*example)[graph.outputs.index("triplet_scores")].numpy()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        given = dict(zip(graph.inputs, example))
        feed = {x.name: given[x.name].numpy() for x in session.get_inputs()}
        (found,) = session.run(["triplet_scores"], feed)
    except Exception as error:  # ONNX Runtime's errors have no useful base class
        cause = str(error).partition("\n")[0]
        raise InputError(f"the export does not run in ONNX Runtime: {cause}") from None
    count = min(len(found), len(wanted))  # the last may fall on either side of the lowest score
    if abs(len(found) - len(wanted)) > 1 or not np.allclose(found[:count], wanted[:count], 0, 1e-3):
        raise InputError("the export gives other scores than the model, so it was not written")
