import math
from functools import reduce

import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import Plan
from instep.extras.slices.tree_sum import TreeSum, subtrees


def plans(slices, ranks, batch_size=100):
    return [Plan(0, batch_size, 1, rank=r, world_size=ranks, pieces=slices) for r in range(ranks)]


def in_pairs(terms):
    """The same tree, built from the leaves up."""
    while len(terms) > 1:
        terms = [reduce(torch.add, terms[n : n + 2]) for n in range(0, len(terms), 2)]
    return terms[0]


@given(st.integers(1, 70), st.integers(0, 70), st.integers(1, 70))
def test_a_rank_adds_its_slices_in_the_trees_order_with_little_memory(slices, first, count):
    own = range(first % slices, min(first % slices + count, slices))
    terms = torch.randn(slices, 3, 5, generator=torch.Generator().manual_seed(slices))
    tree = TreeSum([terms[0]], [own, range(own.stop, slices)], rank=0)
    for _ in range(2):  # the second step uses the same memory again
        for number in own:
            tree.add(number, [terms[number]])
    for (start, end), held in zip(subtrees((0, slices), own), tree.sums, strict=False):
        assert torch.equal(held.views[0], in_pairs(list(terms[start:end])))
    assert len(tree.sums) <= 2 * math.log2(len(own)) + 1


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 200))
def test_the_slices_are_the_same_on_any_number_of_ranks(slices, ranks, more):
    shared, (alone,) = (plans(slices, n, slices + more) for n in (min(ranks, slices), 1))
    assert [share for plan in shared for share in plan.shares()] == alone.shares()
    samples = [range(slices + more)[share] for share in alone.shares()]
    assert all(samples) and [n for part in samples for n in part] == list(range(slices + more))
    assert all(plan.shares() for plan in shared)


def test_up_to_16_slices_the_traffic_is_within_twice_a_rings():
    """In shards. A ring sends and receives 2 * (ranks - 1); so do we, with one subtree each."""
    for slices in range(2, 17):
        for ranks in range(2, slices + 1):
            held = [len(subtrees((0, slices), plan.own_pieces())) for plan in plans(slices, ranks)]
            for own in held:
                sent, received = (own + 1) * (ranks - 1), sum(held) - own + ranks - 1
                assert max(sent, received) <= 2 * 2 * (ranks - 1), (slices, ranks)
