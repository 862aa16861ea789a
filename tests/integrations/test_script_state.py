import random
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch

from sealrun.errors import InputError
from sealrun.integrations.script_state import ScriptState


def test_values_come_back_with_their_types(tmp_path):
    plain = [None, True, 2**70, -0.0, float("inf"), float("nan"), "\ud800é", b"\xff", (1, ["tensor", "0"]), {3}]
    plain += [{1: 2, (3, 4): 5}, Counter("aab"), deque([1], 4), np.float32(0.1), np.eye(2, dtype="int8")[:, :1]]
    shared = torch.arange(4, dtype=torch.bfloat16)
    ScriptState(saved := {"all": (*plain, shared, shared[::2])}, 0, 1).save(tmp_path)
    ScriptState(loaded := {"gained": 1}, 0, 1).load(tmp_path)
    assert repr(loaded) == repr({"gained": 1} | saved)


def test_what_the_script_holds_under_other_names_is_changed_in_place(tmp_path):
    def parts():
        draws = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator().manual_seed(1)]
        return [*draws, defaultdict(list), deque(maxlen=2), torch.nn.BatchNorm1d(1), torch.zeros(1), np.zeros(1)]

    def use(python, numpy, legacy, generator, table, recent, module, tensor, array):
        draws = python.random(), numpy.random(), legacy.rand(), torch.rand(1, generator=generator).item()
        table[len(table)].append(draws), recent.append(draws), module(torch.tensor([[1.0], [draws[0]]]))
        tensor += 1
        array += 1
        return repr((table, recent, module.running_mean, tensor, array))

    first, second = parts(), parts()
    keeper = ScriptState(state := dict(enumerate(first)) | {"pending": 1}, 0, 1)
    use(*first), state.pop("pending")
    keeper.save(tmp_path)
    ScriptState(state := dict(enumerate(second)) | {"pending": 1}, 0, 1).load(tmp_path)
    assert use(*second) == use(*first) and "pending" not in state


def test_what_would_need_a_pickle_is_refused_at_once_by_its_place():
    with pytest.raises(InputError, match=r"state\['pool'\]\['a'\]\[1\] is of type object"):
        ScriptState({"pool": {"a": [1, object()]}}, 0, 1)
    with pytest.raises(InputError, match="Give a dict"):
        ScriptState(7, 0, 1)


def test_another_count_of_ranks_gets_a_state_only_if_all_had_the_same(tmp_path):
    for rank in range(2):
        ScriptState({"seen": 5}, rank, 2).save(tmp_path)
    ScriptState(state := {}, 2, 3).load(tmp_path)
    assert state == {"seen": 5}
    ScriptState({"seen": 6}, 1, 2).save(tmp_path)
    with pytest.raises(InputError, match="Start 2 again"):
        ScriptState({}, 0, 1).load(tmp_path)
