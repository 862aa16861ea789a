import hashlib
from pathlib import Path

import pytest

from sealrun.errors import InputError
from sealrun.usercode import UserFunction, bare_name


def written(tmp_path, source):
    (tmp_path / "own.py").write_text(source)
    return UserFunction.named(f"{tmp_path}/own.py:f")


def test_a_name_is_cut_at_its_last_file_and_other_text_is_no_function():
    text = "/a.py:b/c.py:reward"
    assert UserFunction.parse(text) == UserFunction(Path("/a.py:b/c.py"), "reward")
    assert (str(UserFunction.named(text)), bare_name(text), bare_name("exact")) == (text, "reward", "exact")
    assert UserFunction.parse("module:reward") is None
    with pytest.raises(InputError, match=r"Write it as file\.py:function"):
        UserFunction.named("module:reward")


def test_the_hash_is_of_the_files_bytes_and_executes_nothing(tmp_path):
    source = "def f(): ...\nraise SystemExit(3)\n"
    function = written(tmp_path, source)
    assert function.hash() == hashlib.sha256(source.encode()).hexdigest()
    with pytest.raises(InputError, match=r"own\.py:f raised SystemExit at .*own\.py, line 2"):
        function.load()


def test_a_load_runs_the_bytes_that_it_hashed_and_keeps_stdout_clean(tmp_path, capsys):
    for value in (1, 2):
        function = written(tmp_path, f"print('chatter')\ndef f(): return {value}")
        loaded = function.load()
        assert (loaded.function(), loaded.sha256) == (value, function.hash())
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("parameters", "given"), [("a", {"a": 1}), ("a, **rest", {"a": 1, "b": 2})])
def test_a_function_is_given_the_arguments_that_it_names(tmp_path, parameters, given):
    assert written(tmp_path, f"def f({parameters}): ...").load().accepted({"a": 1, "b": 2}) == given
