import pytest

from sealrun.data.problems import Problems
from sealrun.errors import InputError


def refusal(found):
    problems = Problems()
    for place, problem in found:
        problems.add(place, problem)
    with pytest.raises(InputError) as error:
        problems.refuse()
    return str(error.value).splitlines()


def test_rows_with_one_cause_share_a_line_and_hide_no_other_cause():
    blank = [(f"a.csv, line {line}", f"messages[{line % 3}] is blank.") for line in range(1, 1501)]
    first, second = refusal([*blank, ("a.csv, line 1501", "no prompt."), ("b.csv, line 2", "no prompt.")])
    assert first.startswith("a.csv, line 1: messages[1] is blank. (1,499 more rows too: 2, 3, ")
    assert first.endswith("19, 20, …)")
    assert second == "a.csv, line 1501: no prompt. (1 more row too: b.csv, line 2)"


def test_causes_past_the_twentieth_are_counted():
    lines = refusal((f"a.csv, line {line}", f"no tool {'x' * line}.") for line in range(1, 24))
    assert (len(lines), lines[-1]) == (21, "3 more rows have problems too.")
