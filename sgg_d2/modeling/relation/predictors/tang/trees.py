"""VCTree's binary trees over the boxes of each image, and the LSTMs that run along them.

All nodes of one level, in all images, take their step together. Shapes: N boxes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import take


def spanning_tree(scores: np.ndarray) -> list[tuple[int, int]]:
    """Grow a tree from (n, n) scores by parent and child, always along the best edge.

    Returns:
        Each node and its parent, in the order that they joined. The root's parent is -1.
    """
    if not len(scores):
        return []
    root = int(scores.mean(axis=1).argmax())
    edges = [(root, -1)]
    is_outside = np.arange(len(scores)) != root
    best_scores = scores[root].copy()
    parent_ranks = np.zeros(len(scores), dtype=np.int64)  # places in `edges`
    while is_outside.any():
        outside = np.flatnonzero(is_outside)
        # Of equal edges, that of the earliest parent wins, and then that of the lowest child.
        child = int(outside[np.lexsort((parent_ranks[outside], -best_scores[outside]))[0]])
        edges.append((child, edges[parent_ranks[child]][0]))
        is_outside[child] = False
        is_better = scores[child] > best_scores
        best_scores[is_better] = scores[child, is_better]
        parent_ranks[is_better] = len(edges) - 1
    return edges


@dataclass
class Forest:
    """A binary tree for each image of a batch. A missing parent or child is N.

    Attributes:
        parents: (N,) each box's parent.
        children: (N, 2) its left child, which was its first, and its right, its next sibling.
        levels: The boxes at each depth, from the roots down.
    """

    parents: Tensor
    children: Tensor
    levels: tuple[Tensor, ...]

    @classmethod
    def grow(cls, logits: list[Tensor]) -> "Forest":
        """Build the trees from each image's (n, n) logits, by parent and child."""
        count = sum(map(len, logits))
        all_scores = torch.cat([x.detach().flatten() for x in logits]).sigmoid().cpu().numpy()
        parents = np.full(count, count)
        children = np.full((count, 2), count)
        depths = np.zeros(count, dtype=np.int64)
        first_box = first_score = 0
        for size in map(len, logits):
            scores = all_scores[first_score : first_score + size**2].reshape(size, size)
            last_child: dict[int, int] = {}
            for child, parent in np.array(spanning_tree(scores)[1:], dtype=int) + first_box:
                above = last_child.get(parent, parent)
                children[above, int(parent in last_child)] = child
                parents[child] = above
                depths[child] = depths[above] + 1
                last_child[parent] = child
            first_box += size
            first_score += size**2
        table = np.column_stack([parents, children, depths.argsort(kind="stable")])
        columns = torch.from_numpy(table).to(logits[0].device)
        level_sizes = np.bincount(depths, minlength=1).tolist()
        return cls(columns[:, 0], columns[:, 1:3], columns[:, 3].split(level_sizes))


def _step(gates: Tensor, highway: Tensor, memories: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return a level's outputs and memories. `gates` has a forget gate for each of `memories`."""
    write, read, *forgets, update, mix = gates.float().chunk(len(memories) + 4, dim=1)
    memory = write.sigmoid() * update.tanh()
    for forget, earlier in zip(forgets, memories):
        memory = memory + forget.sigmoid() * earlier
    return torch.lerp(highway.float(), read.sigmoid() * memory.tanh(), mix.sigmoid()), memory


class UpwardLSTM(nn.Module):
    """Gives each node a vector from its input and its two children."""

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__()
        self.highway = nn.Linear(input_dim, dim)
        self.of_input = nn.Linear(input_dim, 6 * dim)
        self.of_left = nn.Linear(dim, 6 * dim)
        self.of_right = nn.Linear(dim, 6 * dim)

    def forward(self, x: Tensor, forest: Forest) -> Tensor:
        """Map (N, input_dim) to (N, dim)."""
        highway, gates = self.highway(x), self.of_input(x)
        outputs = memories = _zero_states(highway)
        for rows in reversed(forest.levels):
            left, right = take(forest.children, rows).T
            of_children = self.of_left(take(outputs, left)) + self.of_right(take(outputs, right))
            earlier = [take(memories, left), take(memories, right)]
            output, memory = _step(take(gates, rows) + of_children, take(highway, rows), earlier)
            outputs = outputs.index_copy(0, rows, output)
            memories = memories.index_copy(0, rows, memory)
        return outputs[:-1]


class DownwardLSTM(nn.Module):
    """Gives each node a vector from its input and its parent."""

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__()
        self.highway = nn.Linear(input_dim, dim)
        self.of_input = nn.Linear(input_dim, 5 * dim)
        self.of_parent = nn.Linear(dim, 5 * dim)

    def forward(
        self,
        x: Tensor,
        forest: Forest,
        last_inputs: Callable[[Tensor, Tensor], Tensor] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Map (N, input_dim) to (N, dim).

        Args:
            last_inputs: If `x` lacks the last columns, this gives them for a level: from its (n,)
                parents, and their (n, dim) outputs.
            mask: (N, dim) factors of the outputs, for dropout.
        """
        width = x.shape[1]
        highway = F.linear(x, self.highway.weight[:, :width], self.highway.bias)
        gates = F.linear(x, self.of_input.weight[:, :width], self.of_input.bias)
        last_weights = [layer.weight[:, width:] for layer in (self.highway, self.of_input)]
        outputs = memories = _zero_states(highway)
        for rows in forest.levels:
            parents = take(forest.parents, rows)
            above = take(outputs, parents)
            level_highway = take(highway, rows)
            level_gates = take(gates, rows) + self.of_parent(above)
            if last_inputs is not None:
                rest = last_inputs(parents, above)
                level_highway = level_highway + F.linear(rest, last_weights[0])
                level_gates = level_gates + F.linear(rest, last_weights[1])
            output, memory = _step(level_gates, level_highway, [take(memories, parents)])
            output = output if mask is None else output * take(mask, rows)
            outputs = outputs.index_copy(0, rows, output)
            memories = memories.index_copy(0, rows, memory)
        return outputs[:-1]


def _zero_states(like: Tensor) -> Tensor:
    """Return float32 zeros with one row more than `like`, which stands for a missing node."""
    return like.new_zeros(len(like) + 1, like.shape[1], dtype=torch.float32)


class TreeLayer(nn.Module):
    """Concatenates an upward and a downward LSTM, each of half the width `dim`."""

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__()
        self.upward = UpwardLSTM(input_dim, dim // 2)
        self.downward = DownwardLSTM(input_dim, dim - dim // 2)

    def forward(self, x: Tensor, forest: Forest) -> Tensor:
        return torch.cat([self.upward(x, forest), self.downward(x, forest)], dim=1)
