"""The attribute head of the paper and of VinVL.

Shapes: N boxes, D box features, A attributes. Logits have one more column, "none", at the end.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.structures import Instances
from torch import Tensor, nn

from ..utils.errors import InputError


class AttributeHead(nn.Module):
    """Names a box's attributes from its feature and its class."""

    @configurable
    def __init__(
        self,
        input_dim: int,
        *,
        num_classes: int,
        num_attributes: int,
        embed_dim: int = 256,
        fc_dim: int = 512,
        loss_weight: float = 0.5,
        score_thresh: float = 0.0,
        max_per_image: int = 100,
        max_per_box: int = 16,
    ) -> None:
        super().__init__()
        self.class_embedding = nn.Embedding(num_classes, embed_dim)
        self.fc = nn.Linear(input_dim + embed_dim, fc_dim)
        self.classifier = nn.Linear(fc_dim, num_attributes + 1)
        nn.init.normal_(self.class_embedding.weight, std=0.01)
        for layer in (self.fc, self.classifier):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        self.loss_weight, self.score_thresh = loss_weight, score_thresh
        self.max_per_image, self.max_per_box = max_per_image, min(max_per_box, num_attributes)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_dim: int) -> dict[str, Any]:
        node = cfg.MODEL.ROI_ATTRIBUTE_HEAD
        if node.NUM_ATTRIBUTES <= 0:
            raise InputError(
                "MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES is not set; set it, or build the model "
                "with SceneGraphTrainer.build_model, which takes it from the data"
            )
        return {
            "input_dim": input_dim,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "num_attributes": node.NUM_ATTRIBUTES,
            "embed_dim": node.EMBED_DIM,
            "fc_dim": node.FC_DIM,
            "loss_weight": node.LOSS_WEIGHT,
            "score_thresh": node.SCORE_THRESH_TEST,
            "max_per_image": node.MAX_PER_IMAGE,
            "max_per_box": node.MAX_PER_BOX,
        }

    def forward(self, features: Tensor, classes: Tensor) -> Tensor:
        """(N, D) features and (N,) classes to (N, A + 1) logits."""
        joined = torch.cat([features, self.class_embedding(classes)], dim=1)
        return self.classifier(F.relu(self.fc(joined)))

    def losses(self, logits: Tensor, instances: list[Instances]) -> dict[str, Tensor]:
        """`instances` are the N boxes, with `gt_attributes`: (n, any) ids, padded with -1."""
        width = logits.shape[1]
        targets = [_targets(boxes.gt_attributes, width) for boxes in instances if len(boxes)]
        target = torch.cat(targets) if targets else logits.new_zeros(0, width)
        total = -(target * F.log_softmax(logits.float(), dim=1)).sum()
        return {"loss_attribute": self.loss_weight * total / max(len(logits), 1)}

    def inference(self, logits: Tensor, instances: list[Instances]) -> None:
        """Set `pred_attributes` and `attribute_scores`: (n, slots), best first; -1 and 0 pad."""
        probs = F.softmax(logits.float(), dim=1)
        for image_probs, boxes in zip(probs.split([len(x) for x in instances]), instances):
            scores, ids = self._cut(image_probs).topk(self.max_per_box, dim=1)
            boxes.attribute_scores, boxes.pred_attributes = scores, ids.masked_fill(scores == 0, -1)

    def _cut(self, probs: Tensor) -> Tensor:
        probs = probs * (probs > self.score_thresh)
        probs[:, -1] = 0
        # The paper's cap counts the zero entries too, so it is looser than its name.
        if not probs.numel():
            return probs
        rank = (self.max_per_image + (probs == 0).sum().view(1)).clamp(max=probs.numel())
        return probs * (probs >= probs.flatten().sort(descending=True).values[rank - 1])


def _targets(attributes: Tensor, width: int) -> Tensor:
    """(n, width): 1 / count at each listed id. A box without attributes gets zeros."""
    listed = attributes >= 0
    target = torch.zeros(len(attributes), width, device=attributes.device)
    target.scatter_(1, attributes.masked_fill(~listed, width - 1), 1.0)
    target[:, -1] = 0  # where the padding went
    return target / listed.sum(dim=1, keepdim=True).clamp(min=1)
