import random
from collections import Counter

import pytest
import torch
from support.tiny import VOCABULARY, tiny_model

from sealrun.compute.generation import generate
from sealrun.compute.network import Network
from sealrun.models.lora import add_adapter
from sealrun.plans.recipe import LoraSettings

STOP_IDS = list(range(0, VOCABULARY, 12))


def prompts(shared=12):
    draw = random.Random(1)
    prefix = [draw.randrange(VOCABULARY) for _ in range(shared)]
    rows = [prefix + [draw.randrange(VOCABULARY) for _ in range(length)] for length in (1, 9, 4, 15, 2, 7)]
    return [*rows, rows[1], rows[3][:-3]]


def reference(model, prompt, stop_ids, length):
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": length, "do_sample": False, "eos_token_id": stop_ids, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("shared", [0, 12])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2", "lfm2"])
def test_greedy_output_equals_that_of_transformers(family, shared, monkeypatch):
    monkeypatch.setattr("sealrun.compute.decoding._GROWTH", 2)
    model = tiny_model(family, initializer_range=0.3, tie_word_embeddings=False)
    expected = [reference(model, prompt, STOP_IDS, 14) for prompt in prompts(shared)]
    found = generate(Network(model), prompts(shared), STOP_IDS, 14)
    assert [completion.ids for completion in found] == expected
    assert [completion.finished for completion in found] == [ids[-1] in STOP_IDS for ids in expected]
    assert len({len(ids) for ids in expected}) > 1


def test_draws_depend_on_neither_the_batch_nor_the_path():
    def sample(network, rows, seeds):
        return [item.ids for item in generate(network, rows, STOP_IDS, 10, temperature=1.0, seeds=seeds)]

    network, seeds = Network(tiny_model()), list(range(100, 108))
    together = sample(network, prompts(), seeds)
    assert together == [sample(network, [row], [seed])[0] for row, seed in zip(prompts(), seeds, strict=True)]
    assert together == sample(Network(tiny_model(), path="plain"), prompts(), seeds)
    assert together[1] != together[6]


def test_samples_follow_the_distribution_at_the_temperature():
    model, prompt, count = tiny_model(initializer_range=0.3), [7, 8, 9], 2000
    expected = (model(torch.tensor([prompt])).logits[0, -1] / 0.6).softmax(0)
    drawn = Counter(item.ids[0] for item in generate(Network(model), [prompt] * count, [], 1, temperature=0.6))
    for chance, token in zip(*(part.tolist() for part in expected.topk(5)), strict=True):
        assert drawn[token] / count == pytest.approx(chance, abs=4 * (chance * (1 - chance) / count) ** 0.5)


def test_shared_prefixes_are_prefilled_once_and_finished_rows_leave_the_batch():
    network, computed = Network(tiny_model(initializer_range=0.3, tie_word_embeddings=False)), []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    found = generate(network, prompts(), STOP_IDS, 14)
    assert computed[0] == 12 + 1 + 9 + 4 + 15 + 2 + 7
    assert sum(computed[1:]) == sum(len(completion.ids) - 1 for completion in found)


def test_a_completion_ends_with_the_context_of_the_model():
    found = generate(Network(tiny_model("gpt2", max_position_embeddings=10)), [[5] * 7, [5] * 10], [], 50)
    assert [(len(item.ids), item.finished) for item in found] == [(3, False), (0, False)]


def test_one_long_prompt_does_not_make_the_cache_of_every_row_long():
    network, rows = Network(tiny_model(), max_tokens=16), []
    network.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    generate(network, [[n, n] for n in range(10, 40)] + [[50] * 200], [], 2)
    assert rows == [1, 30, 1, 1]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_prepacked_weights_follow_the_adapter_and_leave_the_model_as_it_was(family, monkeypatch):
    monkeypatch.setattr("sealrun.compute.prepacking._LEAST_ELEMENTS", 1)
    model = tiny_model(family, initializer_range=0.3, tie_word_embeddings=False, attention_bias=True)
    model = add_adapter(model, LoraSettings(), 0)
    network, answers = Network(model), []
    for _ in range(2):
        for name, parameter in model.named_parameters():
            if "lora_B" in name or name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
        answers.append([reference(model, prompt, STOP_IDS, 30) for prompt in prompts()])
        with torch.profiler.profile() as profile:
            assert [completion.ids for completion in generate(network, prompts(), STOP_IDS, 30)] == answers[-1]
        used = {event.name for event in profile.events()}
        assert ("mkldnn::_linear_pointwise" in used) == torch.backends.mkldnn.is_available()
    assert answers[0] != answers[1]
