"""The prefix tree and sequence packing, without a model."""

from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import forests
from skylift.data.batching.microbatches import MicrobatchSchedule, assign_microbatches
from skylift.data.batching.pack import TokenBudget
from skylift.data.batching.tree import PrefixSharing, build_tree
from skylift.types import Sequence

SHARING = PrefixSharing(key_cost=0.04)
# Runs of a few symbols, so that common prefixes of every length are likely.
runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=1, max_size=6)
paths = runs.map(lambda pairs: [0] + [symbol for symbol, length in pairs for _ in range(length)])


def sequence(tokens):
    return Sequence(np.array(tokens, dtype=np.int32), np.arange(len(tokens)) > 0)


def computed(batches):
    return sum(batch.forest.tokens for batch in batches)


@given(st.lists(st.lists(paths, min_size=1, max_size=2), min_size=1, max_size=12), st.integers(1, 200), st.booleans())
def test_every_sequence_comes_out_once_and_whole_within_the_budget(groups, limit, share):
    groups = [tuple(map(sequence, group)) for group in groups]
    batches = assign_microbatches(groups, TokenBudget(limit, SHARING if share else None))
    assert sorted(id(x) for batch in batches for x in batch.sequences) == sorted(id(x) for g in groups for x in g)
    for batch in batches:
        inside = [group for group in groups if group[0] in batch.sequences]
        assert len(inside) == 1 or SHARING.cost(batch.forest) <= limit
        for group in inside:
            at = batch.sequences.index(group[0])
            assert tuple(batch.sequences[at : at + len(group)]) == group
        predictors, targets = [], []
        for number, member in enumerate(batch.sequences):
            places = batch.token_indices[batch.sequence_indices == number]
            assert batch.tokens[places].tolist() == member.tokens.tolist()
            assert batch.positions[places].tolist() == list(range(len(member)))
            predictors += places[:-1].tolist()
            targets += member.tokens[1:].tolist()
        assert batch.predicted.rows[batch.target_indices].tolist() == predictors
        assert batch.targets[batch.target_indices].tolist() == targets
        assert set(batch.token_indices.tolist()) == set(range(batch.forest.tokens))  # no padding


def test_long_prefixes_are_computed_exactly_once_at_any_depth():
    blocks = [[number] * 20 for number in range(12)]
    routes = [(0, 1, 2), (0, 1, 3), (0, 4), (0, 1, 2, 5), (0, 1, 2), (6, 7), (6, 8), (9,)]
    tree = build_tree([np.concatenate([blocks[block] for block in route]) for route in routes], SHARING)
    assert tree.forest.tokens == 20 * len({route[:depth] for route in routes for depth in range(1, len(route) + 1)})


def test_a_prefix_that_saves_less_than_it_costs_is_not_shared():
    assert build_tree([np.array([1, 1, 2, 2]), np.array([1, 1, 3, 3])], SHARING).forest.tokens == 8
    deep = [np.array([1] * 1000 + ending) for ending in ([2] * 10 + [3], [2] * 10 + [4], [5])]
    assert (
        build_tree(deep, SHARING).forest.tokens == 1000 + 11 + 11 + 1
    )  # ten tokens do not pay for gathering 1,000 keys


def test_gathered_keys_count_towards_the_budget():
    groups = [(sequence([1] * 100 + [number] * 5),) for number in range(2, 12)]
    assert len(assign_microbatches(groups, TokenBudget(200, PrefixSharing(key_cost=0.0)))) == 1
    assert len(assign_microbatches(groups, TokenBudget(200, PrefixSharing(key_cost=0.1)))) > 1


def test_a_tree_is_cut_where_it_repeats_the_least():
    def family(name, count):
        return [[0] * 30 + [name] * 200 + [10 + member] * 40 for member in range(count)]

    members = family(1, 2) + family(2, 4) + family(3, 3)
    batches = assign_microbatches(
        [(sequence(tokens),) for tokens in members[::-1]], TokenBudget(560, PrefixSharing(key_cost=0.0))
    )

    def distinct(part):
        return len({tuple(tokens[:end]) for tokens in part for end in range(1, len(tokens) + 1)})

    splits = [
        [members[a:b] for a, b in pairwise((0, *cuts, 9))] for n in (1, 2, 3) for cuts in combinations(range(1, 9), n)
    ]
    sizes = [list(map(distinct, split)) for split in splits]
    assert computed(batches) == min(sum(each) for each in sizes if max(each) <= 560)


def test_a_chain_of_a_thousand_prefixes_needs_no_recursion():
    tree = build_tree([np.ones(10 * length, dtype=np.int32) for length in range(1, 1200)], PrefixSharing(key_cost=0.0))
    assert tree.forest.tokens == 11990


def assigned(groups, budget, ranks, **schedule):
    return [assign_microbatches(groups, budget, MicrobatchSchedule(index, ranks, **schedule)) for index in range(ranks)]


@given(st.lists(st.integers(2, 90), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 3))
def test_ranks_get_every_sequence_once_in_equally_many_batches_within_the_budget(lengths, ranks, stages):
    groups = [(member,) for member in forests.unrelated(0, lengths)]
    by_rank = assigned(
        groups, TokenBudget(100, SHARING), ranks, stages=stages, min_microbatches=stages, interleaved=True
    )
    assert len(set(map(len, by_rank))) == 1 and len(by_rank[0]) % (len(by_rank[0]) // stages) == 0
    batches = [batch for rank_batches in by_rank for batch in rank_batches]
    assert sorted(id(x) for batch in batches for x in batch.sequences) == sorted(id(x) for (x,) in groups)
    assert all(batch.forest.tokens <= (100 if batch.sequences else 1) for batch in batches)


def test_ranks_get_equal_work_and_not_equal_counts():
    groups = [(member,) for member in forests.unrelated(0, [1000, *[100] * 18])]
    by_tokens, by_work = (assigned(groups, TokenBudget(4096, attention=cost), 2) for cost in (0.0, 1e-3))
    assert sorted(batch.forest.tokens for (batch,) in by_tokens) == [1400, 1400]
    assert sorted(len(batch.sequences) for (batch,) in by_work) == [1, 18]  # 2,000 tokens' worth against 1,980


def test_samples_with_a_long_prefix_in_common_go_to_one_rank():
    generator = np.random.default_rng(0)
    system, prompts = generator.integers(2, 256, 30), generator.integers(2, 256, (4, 200))
    members = [[*system, *prompt, *generator.integers(2, 256, 20 + n)] for prompt in prompts for n in range(6)]
    by_rank = assigned([(sequence(tokens),) for tokens in members], TokenBudget(4096, PrefixSharing(0.0)), 4)
    assert [batch.forest.tokens for (batch,) in by_rank] == [30 + 200 + sum(range(20, 26))] * 4
