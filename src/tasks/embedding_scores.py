"""Scores of a whole set of embeddings. They work in blocks, and never hold an N x N matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**24
K_MEANS_ROUNDS = 100  # at most


def _blocks(rows: Tensor, columns: int) -> Iterator[tuple[int, Tensor]]:
    size = max(1, BLOCK_ELEMENTS // columns)
    return ((start, rows[start : start + size]) for start in range(0, len(rows), size))


def neighbours(embeddings: Tensor, k: int) -> Tensor:
    """For each unit vector, the `k` nearest others, the nearest first."""
    nearest = []
    for start, block in _blocks(embeddings, len(embeddings)):
        similarity = block @ embeddings.T
        similarity.diagonal(start).fill_(-torch.inf)
        nearest.append(similarity.topk(min(k, len(embeddings) - 1)).indices)
    return torch.cat(nearest)


def k_means(points: Tensor, clusters: int) -> Tensor:
    """Each point's cluster, by Lloyd's method from `spread_out` centres."""
    centres, assigned = spread_out(points, clusters), torch.empty(0)
    for _ in range(K_MEANS_ROUNDS):
        before = assigned
        blocks = (block for _, block in _blocks(points, clusters))
        assigned = torch.cat([torch.cdist(block, centres).argmin(1) for block in blocks])
        if torch.equal(assigned, before.to(assigned)):
            break
        sizes = assigned.bincount(minlength=clusters)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, assigned, points)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return assigned


def spread_out(points: Tensor, count: int) -> Tensor:
    """k-means++ with a fixed seed: each centre is likelier the farther it is from the others."""
    draws = torch.rand(count, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    distances, centres = points.new_ones(len(points)), []
    for draw in draws.tolist():
        running = distances.double().cumsum(0)
        chosen = torch.searchsorted(running, draw * running[-1]).clamp_max(len(points) - 1)
        centres.append(points[chosen])
        to_new = (points - centres[-1]).square().sum(1)
        distances = to_new if len(centres) == 1 else distances.minimum(to_new)
    return torch.stack(centres)


def nmi(labels: Tensor, clusters: Tensor) -> float:
    """Mutual information over the mean of the two entropies."""

    def entropy(values: Tensor) -> float:
        shares = values.unique(return_counts=True)[1].double() / len(values)
        return float(-(shares * shares.log()).sum())

    apart = entropy(labels) + entropy(clusters)
    together = entropy(labels * (int(clusters.max()) + 1) + clusters)
    return 2 * (apart - together) / apart if apart else 1.0
