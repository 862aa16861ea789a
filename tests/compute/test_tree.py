from hypothesis import given, settings
from hypothesis import strategies as st

from sealrun.compute.passes import Trunk, cut_passes, cut_with_trunks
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
    assert [node for chain in tree.chains for node in chain] == list(range(len(tree)))
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert [tree.tokens[node] for node in path] == ids
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert tree.ancestors(node).tolist() == path[:depth].tolist()


def leaves(branches, prefix=()):
    for branch in branches:
        if isinstance(branch, Trunk):
            yield from leaves(branch.branches, (*prefix, *branch.ids))
        else:
            yield list(prefix), branch


@seeded
@given(rows, st.integers(1, 80), st.none() | st.integers(1, 4), st.randoms(), st.booleans())
def test_passes_hold_every_sequence_once_and_keep_their_limits(rows, max_tokens, max_examples, draw, trunks):
    sequences = [Sequence([*ids, 9], list(range(draw.randint(1, len(ids)), len(ids) + 1))) for ids in rows]
    passes = list(leaves((cut_with_trunks if trunks else cut_passes)(sequences, max_tokens, max_examples)))
    assert sorted(index for _, members in passes for index in members) == list(range(len(sequences)))
    for prefix, members in passes:
        held = [sequences[index] for index in members]
        assert all(ids[: len(prefix)] == prefix and trained[0] > len(prefix) for ids, trained in held)
        assert len(held) <= (max_examples or len(held))
        assert len(held) == 1 or len(Tree([ids[len(prefix) :] for ids, _ in held])) <= max_tokens
