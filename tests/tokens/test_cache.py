import os
import threading

import pytest
from support.families import family_tokenizer
from support.recipes import write_rows

from sealrun.data.dataset import open_dataset
from sealrun.data.settings import DataSettings
from sealrun.data.shapes import TARGETS
from sealrun.errors import InputError
from sealrun.tokens.cache import tokenized
from sealrun.tokens.overlong import Limit
from sealrun.tokens.rendering import Renderer
from sealrun.tokens.sequences import Sequence


class Counting(Renderer):
    rendered = 0

    def sequences(self, *arguments):
        self.rendered += 1
        return super().sequences(*arguments)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEALRUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def dataset(folder, records, name="train.jsonl"):
    return open_dataset(str(write_rows(folder / name, records)), DataSettings(), TARGETS)


def of_lengths(folder, *lengths):
    """As plain text, a row is BOS, the prompt, one target and EOS."""
    records = [{"prompt": chr(97 + n) * (length - 3), "completion": "y"} for n, length in enumerate(lengths)]
    return dataset(folder, records), Counting(family_tokenizer("llama3"), plain_text=True)


def unlimited(rows, renderer):
    return list(tokenized(rows, renderer, Limit("error", None)))


def test_cached_rows_are_the_renderers_own(tmp_path):
    turns = [[{"role": role, "content": role * n} for role in ["user", "assistant"] * n] for n in (1, 3, 2)]
    rows, renderer = dataset(tmp_path, [{"messages": m} for m in turns]), Renderer(family_tokenizer("qwen3"))
    assert unlimited(rows, renderer) == [renderer.sequences(row) for row in rows]
    assert [len(sequences) for sequences in unlimited(rows, renderer)] == [1, 3, 2]
    prompts = tokenized(rows, renderer, Limit("error", None, reserve=5))
    assert list(prompts) == [[Sequence(renderer.prompt(row), [])] for row in rows]


def test_the_same_rows_at_another_path_are_not_tokenised_again(tmp_path):
    first = unlimited(*of_lengths(tmp_path / "a", 5, 6))
    rows, renderer = of_lengths(tmp_path / "b", 5, 6)
    assert (unlimited(rows, renderer), renderer.rendered) == (first, 0)


def test_other_rows_settings_or_vocabularies_get_their_own_tokens(tmp_path):
    rows = dataset(tmp_path, [{"prompt": "abc", "completion": "b"}])
    larger = family_tokenizer("qwen3")
    larger.add_tokens(["abc"])
    found = [
        unlimited(rows, Renderer(family_tokenizer("qwen3"))),
        unlimited(rows, Renderer(family_tokenizer("qwen3"), template_kwargs={"enable_thinking": False})),
        unlimited(rows, Renderer(larger)),
        unlimited(dataset(tmp_path, [{"prompt": "abc", "completion": "c"}]), Renderer(family_tokenizer("qwen3"))),
    ]
    assert len(set(map(repr, found))) == 4


@pytest.mark.parametrize("name", ["tokens", "ends", "lengths", "index.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, name, damage):
    whole = unlimited(*of_lengths(tmp_path, 5, 6))
    (path,) = cache.glob(f"*/{name}")
    data = path.read_bytes()
    path.unlink()
    if damage != "remove":
        path.write_bytes(data[:8] if damage == "cut" else data[:8] + bytes([data[8] ^ 1]) + data[9:])
    rows, renderer = of_lengths(tmp_path, 5, 6)
    assert (unlimited(rows, renderer), renderer.rendered) == (whole, 2)


@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: b""], ids=["changed", "emptied"])
def test_tokens_that_are_damaged_while_in_use_are_rebuilt_and_never_read(tmp_path, cache, damage):
    rows, renderer = of_lengths(tmp_path, 5, 6)
    tokens = tokenized(rows, renderer, Limit("error"))
    for path in cache.glob("*/*"):
        path.write_bytes(damage(path.read_bytes()))
    assert (list(tokens), tokens.lengths.tolist()) == ([renderer.sequences(row) for row in rows], [5, 6])


def test_workers_that_start_together_tokenise_once(tmp_path):
    workers, found = [of_lengths(tmp_path, *range(5, 25)) for _ in range(4)], []
    threads = [threading.Thread(target=lambda w=worker: found.append(unlimited(*w))) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [found[0]] * 4
    assert sum(renderer.rendered for _, renderer in workers) == 20


def test_overlong_rows_are_an_error_that_names_them_and_the_remedy(tmp_path):
    with pytest.raises(InputError) as error:
        tokenized(*of_lengths(tmp_path, 1024, 1381, 9, 1412, 1025), Limit("error", 1024))
    assert str(error.value).endswith(
        "train.jsonl, line 2: the row is 1,381 tokens long, and training.max_length is 1,024 (2 more rows too: 4, 5).\n"
        'Raise training.max_length to 1,412, or set data.overlong to "drop" or "truncate".'
    )


def test_a_dropped_row_keeps_its_place_and_is_counted(tmp_path):
    tokens = tokenized(*of_lengths(tmp_path, 8, 9, 7), Limit("drop", 8))
    assert ([[len(ids) for ids, _ in row] for row in tokens], tokens.dropped) == ([[8], [], [7]], 1)


def test_a_huge_row_is_read_as_far_as_each_limit_needs_and_other_rows_only_once(tmp_path):
    rows, renderer = of_lengths(tmp_path, 5, 270_000)
    for length in (8, 1000):
        tokens = tokenized(rows, renderer, Limit("drop", length))
        assert (tokens.unread.tolist(), tokens.dropped, renderer.rendered) == ([False, True], 1, 2)
    assert [len(ids) for ((ids, _),) in tokenized(rows, renderer, Limit("error", 270_000))] == [5, 270_000]


def test_dropping_every_row_is_an_error(tmp_path):
    with pytest.raises(InputError, match="no row fits"):
        tokenized(*of_lengths(tmp_path, 8, 9), Limit("drop", 7))


def test_a_prompt_must_leave_room_for_its_completion(tmp_path):
    rows, renderer = of_lengths(tmp_path, 8, 9)
    assert tokenized(rows, renderer, Limit("drop", 10, reserve=4)).dropped == 1
    with pytest.raises(InputError, match=r"(?s)line 2: the prompt is 7 tokens long.*4 more.*max_length to 11"):
        tokenized(rows, renderer, Limit("error", 10, reserve=4))


def test_twenty_refused_rows_are_named_at_once_and_nothing_is_cached(tmp_path, cache):
    rows = dataset(tmp_path, [{"prompt": f"{n}<|im_end|>", "completion": "a"} for n in range(23)])
    with pytest.raises(InputError) as error:
        unlimited(rows, Renderer(family_tokenizer("smollm2")))
    (line,) = str(error.value).splitlines()
    assert "line 1: message 1 holds" in line and "(22 more rows too: 2, 3, " in line and line.endswith("19, 20, …)")
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_notes_on_rows_are_given_again_from_the_cache(tmp_path):
    messages = [{"role": "user", "content": "a", "name": "ada"}, {"role": "assistant", "content": "b"}]
    rows = dataset(tmp_path, [{"messages": messages}])
    for _ in range(2):
        renderer = Renderer(family_tokenizer("smollm2"))
        unlimited(rows, renderer)
        assert len([note for note in renderer.notes if '"name"' in note]) == 1


def test_the_remedy_is_never_a_length_beyond_the_models_context(tmp_path):
    with pytest.raises(InputError, match="Shorten what does not fit in the model's context of 8 tokens, or set"):
        tokenized(*of_lengths(tmp_path, 8, 9), Limit("error", 8, context=8))


def test_tokens_that_have_long_been_out_of_use_are_removed(tmp_path, cache):
    for length in (5, 6):
        unlimited(*of_lengths(tmp_path, length))
    for index in cache.glob("*/index.json"):
        os.utime(index.parent, (0, 0))
    unlimited(*of_lengths(tmp_path, 5))
    unlimited(*of_lengths(tmp_path, 7))
    rows, renderer = of_lengths(tmp_path, 5)
    unlimited(rows, renderer)
    assert (len(list(cache.glob("*/index.json"))), renderer.rendered) == (2, 0)
