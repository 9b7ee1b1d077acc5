"""Motifs' two ways to give each object a context and a label of its own.

Each is a module from (N, any) inputs to (N, dim) contexts, whose `decode` gives (N, C + 1) logits
and (N,) labels.
"""

import torch
from torch import Tensor, nn

from ...boxes import iou_matrix, nms_by_class
from ...label_embeddings import ClassEmbedding
from ..features import PairBatch
from ..layers import normal_linear, take

SUPPRESSING_IOU = 0.3


class Ordering:
    """Each image's boxes as a sequence, by descending key. Ties keep the order of the boxes."""

    def __init__(self, keys: Tensor, batch: PairBatch) -> None:
        counts, images = [len(x) for x in batch.objects], batch.image_index
        # The paper's code adds 4N in float32. That rounds the keys, and so decides what ties.
        rounded = [x + 4 * len(x) for x in keys.detach().float().split(counts)]
        orders = [x.argsort(descending=True, stable=True) for x in rounded]
        self._shape = max(*counts, 1), len(counts)
        self.slots = torch.cat([order.argsort() for order in orders]) * len(counts) + images

    def pad(self, values: Tensor) -> Tensor:
        """(N, ...) to (steps, images, ...). Zeros follow a sequence, so no box depends on them."""
        padded = values.new_zeros(self._shape[0] * self._shape[1], *values.shape[1:])
        return padded.index_copy(0, self.slots, values).unflatten(0, self._shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return take(padded.flatten(0, 1), self.slots)

    def run(self, lstm: nn.LSTM, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):  # most CPUs have only float32's
            return self.unpad(lstm(self.pad(inputs.float()))[0])


def _by_image(logits: Tensor, batch: PairBatch) -> zip:
    """Each image's (n, C) probabilities, and its (n, C, 4) boxes for each class."""
    probs = logits.detach().float().softmax(dim=1)[:, :-1].split([len(x) for x in batch.objects])
    return zip(probs, (x.pred_class_boxes for x in batch.objects))


class LinearContext(nn.Module):
    """No object LSTM, as in the published checkpoints."""

    def __init__(self, input_dim: int, dim: int, num_classes: int) -> None:
        super().__init__()
        self.context = normal_linear(input_dim, dim, std=input_dim**-0.5)
        self.classifier = normal_linear(input_dim, num_classes + 1, std=input_dim**-0.5)

    def forward(self, inputs: Tensor, batch: PairBatch) -> Tensor:
        return self.context(inputs)

    def decode(self, inputs: Tensor, context: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        logits = self.classifier(inputs)
        if batch.object_targets is not None:
            return logits, batch.object_targets
        if batch.mode == "sgcls":
            return logits, logits[:, :-1].argmax(dim=1)
        return logits, torch.cat([_best_after_nms(*image) for image in _by_image(logits, batch)])


def _best_after_nms(probs: Tensor, boxes: Tensor) -> Tensor:
    classes = torch.arange(probs.shape[1], device=probs.device).repeat(len(probs))
    scores = probs.flatten()
    kept = nms_by_class(boxes.flatten(0, 1), scores, classes, SUPPRESSING_IOU)
    return torch.zeros_like(scores).index_put((kept,), scores[kept]).view_as(probs).argmax(dim=1)


class LSTMContext(nn.Module):
    """An LSTM over the objects, and a second that labels each knowing the label before it."""

    def __init__(
        self, input_dim: int, dim: int, num_classes: int, embed_dim: int, layers: int, legacy: bool
    ) -> None:
        super().__init__()
        self.num_classes, self.legacy = num_classes, legacy
        self.encoder = nn.LSTM(input_dim, dim, layers)
        self.previous_embedding = ClassEmbedding(num_classes, embed_dim, last_word="start")
        self.decoder = nn.LSTMCell(dim + embed_dim, dim)
        self.decoder_classifier = nn.Linear(dim, num_classes + 1)
        for weight in (*self.decoder.weight_ih.chunk(4), *self.decoder.weight_hh.chunk(4)):
            nn.init.orthogonal_(weight.detach())
        nn.init.zeros_(self.decoder.bias_hh)
        nn.init.ones_(self.decoder.bias_hh.detach()[dim : 2 * dim])  # the forget gate

    def forward(self, inputs: Tensor, batch: PairBatch) -> Tensor:
        return self._ordering(batch).run(self.encoder, inputs)

    def _ordering(self, batch: PairBatch) -> Ordering:
        return Ordering(batch.class_probs[:, :-1].amax(dim=1), batch)

    def decode(self, inputs: Tensor, context: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        ordering, background = self._ordering(batch), self.num_classes
        unknown = torch.full_like(batch.labels, background)
        taught = unknown if batch.object_targets is None else batch.object_targets
        previous, state = unknown.new_full((len(batch.objects),), background), None
        steps = []
        for step_context, step_taught in zip(ordering.pad(context), ordering.pad(taught)):
            joined = torch.cat([step_context, self.previous_embedding(previous)], dim=1)
            state = self.decoder(joined, state)
            step_logits = self.decoder_classifier(state[0])
            guessed = step_logits[:, :-1].argmax(dim=1)
            previous = torch.where(step_taught == background, guessed, step_taught)
            steps.append((step_logits, previous))
        logits, labels = (ordering.unpad(torch.stack(column)) for column in zip(*steps))
        if batch.object_targets is None:
            labels = torch.cat([self._assign(*image) for image in _by_image(logits, batch)])
        return logits, labels

    def _assign(self, probs: Tensor, boxes: Tensor) -> Tensor:
        """The surest box takes its class first, and the boxes that overlap it lose that class."""
        labels = torch.full((len(probs),), -1, device=probs.device)
        classes = torch.arange(probs.shape[1], device=probs.device)
        for _ in range(len(probs)):  # indices stay (1,) tensors, so that no step waits for a GPU
            best = probs.masked_fill(labels[:, None] >= 0, -1).argmax().view(1)
            box, label = best // len(classes), best % len(classes)
            overlap = iou_matrix(boxes[:, label][:, 0], boxes[box, label], self.legacy)
            probs = probs.masked_fill((overlap >= SUPPRESSING_IOU) & (classes == label), 0)
            labels[box] = label
        return labels
