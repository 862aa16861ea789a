from hypothesis import given, settings
from hypothesis import strategies as st

from sealrun.compute.passes import Cutter, Fork, Group
from sealrun.compute.tree import Tree
from sealrun.tokens.sequences import Sequence

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
pieces = st.lists(st.sampled_from([[0], [1], [2] * 9, [3] * 20]), min_size=1, max_size=6)
rows = st.lists(pieces.map(lambda parts: [token for part in parts for token in part]), min_size=1, max_size=10)


@seeded
@given(rows)
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = Tree(sequences)
    assert len(tree) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert [tree.tokens[node] for node in path] == ids
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert [other for other in range(node) if tree.ends[other] > node] == path[:depth].tolist()


def leaves(branches, prefix=()):
    for branch in branches:
        if isinstance(branch, Fork):
            yield from leaves(branch.branches, branch.ids)
        else:
            yield list(prefix), branch


@seeded
@given(rows, st.integers(1, 80), st.none() | st.integers(1, 4), st.randoms(), st.booleans(), st.integers(1, 2))
def test_passes_hold_every_group_once_and_keep_their_limits(rows, max_tokens, max_examples, draw, forks, size):
    sequences = [Sequence([*ids, 9], list(range(draw.randint(1, len(ids)), len(ids) + 1))) for ids in rows]
    groups = [Group(sequences[start : start + size]) for start in range(0, len(sequences), size)]
    cutter = Cutter(groups, max_tokens, max_examples)
    passes = list(leaves(cutter.forks() if forks else cutter.passes()))
    assert sorted(index for _, members in passes for index in members) == list(range(len(groups)))
    for prefix, members in passes:
        held = [sequence for index in members for sequence in groups[index].sequences]
        assert all(ids[: len(prefix)] == prefix and trained[0] > len(prefix) for ids, trained in held)
        assert len(members) <= (max_examples or len(members))
        assert len(members) == 1 or len(Tree([ids[len(prefix) :] for ids, _ in held])) <= max_tokens
