"""The object stage of Motifs, which gives each box a context vector and predicts its label.

`LinearContext` and `LSTMContext` have the same interface. `forward` maps (N, input_dim) inputs to
(N, dim) contexts, and `decode` returns (N, C + 1) logits and (N,) labels.
"""

import torch
from torch import Tensor, nn

from ...boxes import iou_matrix, nms_by_class
from ...label_embeddings import ClassEmbedding
from ..features import PairBatch
from ..layers import normal_linear, take

_NMS_IOU = 0.3


class BoxSequences:
    """Arranges each image's boxes as a sequence for an LSTM, in descending order of (N,) `keys`.

    Boxes with equal keys keep their order.
    """

    def __init__(self, keys: Tensor, batch: PairBatch) -> None:
        counts = [len(x) for x in batch.objects]
        # The paper's code adds 4N in float32. That rounds the keys, and so decides which are equal.
        rounded = [x + 4 * len(x) for x in keys.detach().float().split(counts)]
        steps = torch.cat([x.argsort(descending=True, stable=True).argsort() for x in rounded])
        self._shape = (max(*counts, 1), len(counts))  # steps, images
        self._slots = steps * len(counts) + batch.image_index  # in the flattened shape

    def pad(self, values: Tensor) -> Tensor:
        """Arrange (N, ...) values as (steps, images, ...).

        The padding comes after each sequence, so no box's LSTM output depends on it.
        """
        padded = values.new_zeros(self._shape[0] * self._shape[1], *values.shape[1:])
        return padded.index_copy(0, self._slots, values).unflatten(0, self._shape)

    def unpad(self, padded: Tensor) -> Tensor:
        """Return (steps, images, ...) values as (N, ...), in the batch's order of boxes."""
        return take(padded.flatten(0, 1), self._slots)

    def run_lstm(self, lstm: nn.LSTM, inputs: Tensor) -> Tensor:
        """Run `lstm` over the sequences of (N, input_size) inputs, and return each box's output."""
        # Most CPUs have an LSTM kernel only for float32.
        with torch.autocast(inputs.device.type, enabled=False):
            return self.unpad(lstm(self.pad(inputs.float()))[0])


class LinearContext(nn.Module):
    """Linear layers in place of the object LSTM, as in the published checkpoints."""

    def __init__(self, input_dim: int, dim: int, num_classes: int) -> None:
        super().__init__()
        self.context = normal_linear(input_dim, dim, std=input_dim**-0.5)
        self.classifier = normal_linear(input_dim, num_classes + 1, std=input_dim**-0.5)

    def forward(self, inputs: Tensor, batch: PairBatch) -> Tensor:
        return self.context(inputs)

    def decode(self, inputs: Tensor, context: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels. In training, the labels are the batch's targets."""
        logits = self.classifier(inputs)
        if batch.object_targets is not None:
            return logits, batch.object_targets
        if batch.mode == "sgcls":
            return logits, logits[:, :-1].argmax(dim=1)
        labels = [_labels_after_nms(*image) for image in _probs_and_boxes_per_image(logits, batch)]
        return logits, torch.cat(labels)


class LSTMContext(nn.Module):
    """An encoder LSTM over the boxes, and a decoder that labels each given the previous label."""

    def __init__(
        self, input_dim: int, dim: int, num_classes: int, embed_dim: int, layers: int, legacy: bool
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.legacy = legacy
        self.encoder = nn.LSTM(input_dim, dim, layers)
        self.previous_embedding = ClassEmbedding(num_classes, embed_dim, last_word="start")
        self.decoder = nn.LSTMCell(dim + embed_dim, dim)
        self.decoder_classifier = nn.Linear(dim, num_classes + 1)
        for weight in (*self.decoder.weight_ih.chunk(4), *self.decoder.weight_hh.chunk(4)):
            nn.init.orthogonal_(weight.detach())
        nn.init.zeros_(self.decoder.bias_hh)
        nn.init.ones_(self.decoder.bias_hh.detach()[dim : 2 * dim])  # the forget gate

    def forward(self, inputs: Tensor, batch: PairBatch) -> Tensor:
        return _most_confident_first(batch).run_lstm(self.encoder, inputs)

    def decode(self, inputs: Tensor, context: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Return the logits and the labels.

        In training, a box's label is its target (teacher forcing). If the target is background,
        the label is the best foreground class.
        """
        sequences = _most_confident_first(batch)
        background = self.num_classes
        targets = batch.object_targets
        if targets is None:
            targets = torch.full_like(batch.labels, background)
        # In `previous_embedding`, the index of background stands for the start of a sequence.
        previous = batch.labels.new_full((len(batch.objects),), background)
        state = None
        steps = []
        for step_context, step_targets in zip(sequences.pad(context), sequences.pad(targets)):
            step_inputs = torch.cat([step_context, self.previous_embedding(previous)], dim=1)
            state = self.decoder(step_inputs, state)
            step_logits = self.decoder_classifier(state[0])
            best_classes = step_logits[:, :-1].argmax(dim=1)
            previous = torch.where(step_targets == background, best_classes, step_targets)
            steps.append((step_logits, previous))
        logits, labels = (sequences.unpad(torch.stack(column)) for column in zip(*steps))
        if batch.object_targets is None:
            images = _probs_and_boxes_per_image(logits, batch)
            labels = torch.cat([_greedy_labels(*image, self.legacy) for image in images])
        return logits, labels


def _most_confident_first(batch: PairBatch) -> BoxSequences:
    return BoxSequences(batch.class_probs[:, :-1].amax(dim=1), batch)


def _probs_and_boxes_per_image(logits: Tensor, batch: PairBatch) -> list[tuple[Tensor, Tensor]]:
    """Return each image's (n, C) probabilities and its (n, C, 4) boxes for each class."""
    probs = logits.detach().float().softmax(dim=1)[:, :-1].split([len(x) for x in batch.objects])
    return list(zip(probs, [x.pred_class_boxes for x in batch.objects]))


def _labels_after_nms(probs: Tensor, boxes: Tensor) -> Tensor:
    """Give each box its best class among those in which it survives per-class NMS."""
    classes = torch.arange(probs.shape[1], device=probs.device).repeat(len(probs))
    scores = probs.flatten()
    kept = nms_by_class(boxes.flatten(0, 1), scores, classes, _NMS_IOU)
    return torch.zeros_like(scores).index_put((kept,), scores[kept]).view_as(probs).argmax(dim=1)


def _greedy_labels(probs: Tensor, boxes: Tensor, legacy: bool) -> Tensor:
    """Label the most confident box first, and rule out its class for the boxes that overlap it."""
    labels = torch.full((len(probs),), -1, device=probs.device)
    classes = torch.arange(probs.shape[1], device=probs.device)
    for _ in range(len(probs)):
        # The indices stay (1,) tensors, so that no step waits for a GPU.
        best = probs.masked_fill(labels[:, None] >= 0, -1).argmax().view(1)
        box = best // len(classes)
        label = best % len(classes)
        ious = iou_matrix(boxes[:, label][:, 0], boxes[box, label], legacy)
        probs = probs.masked_fill((ious >= _NMS_IOU) & (classes == label), 0)
        labels[box] = label
    return labels
