import numpy as np
import pytest
import torch
from support.tiny import tiny_model

from sealrun.models.speech.prompts import FRAME, Example, cut_passes
from sealrun.models.speech.talker import Talker
from sealrun.models.speech.voice import Voice, speech_loss
from sealrun.plans.speech import TalkerSettings

BOOKS, ENTRIES = 4, 16


def make_voice(family="llama", **talker):
    voice = Voice(tiny_model(family), Talker(TalkerSettings(**talker), 32, BOOKS, ENTRIES))
    for parameter in voice.talker.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return voice


def example(text, frames):
    tokens = np.array([*range(5, 5 + text), *[FRAME] * frames])
    codes = np.random.default_rng(text).integers(ENTRIES, size=(len(tokens), BOOKS))
    return Example(tokens, codes * (tokens == FRAME)[:, None], frames)


def place_by_place(voice, shown):
    """The loss of each decision, with nothing in sight but what comes before it."""
    talker, text = voice.talker, len(shown.tokens) - shown.frames
    inputs = voice.backbone.get_input_embeddings()(torch.tensor(shown.tokens[:text]))
    stops, codes = [], []
    for frame in [*shown.codes[text:].tolist(), None]:
        state = voice.backbone(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[:, -1]
        outputs = [talker(state, torch.tensor([(frame or [])[:k]], dtype=torch.long))[0, -1] for k in range(BOOKS)]
        stops.append(-talker.stop_head(outputs[0]).log_softmax(0)[int(frame is None)])
        if frame:
            logits = [talker.tables[k] @ talker.bridge_out(outputs[k]) for k in range(BOOKS)]
            codes.append(torch.stack([-logits[k].log_softmax(0)[frame[k]] for k in range(BOOKS)]))
            inputs = torch.cat([inputs, sum(talker.tables[k, frame[k]] for k in range(BOOKS))[None]])
    return stops, codes


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2", "lfm2", "mamba"])
@torch.no_grad()
def test_a_padded_pass_has_the_loss_of_deciding_place_by_place(family):
    voice, examples = make_voice(family, hidden_size=24), [example(3, 2), example(7, 3), example(4, 1)]
    parts = [place_by_place(voice, shown) for shown in examples]
    stop, by_book = (torch.stack([loss for part in parts for loss in part[kind]]).mean(0) for kind in (0, 1))
    expected = (stop + 32 / BOOKS * by_book.sum()) / 33
    assert speech_loss(*voice(examples), frames=6, rows=3).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "mamba"])
@torch.no_grad()
def test_speech_through_the_cache_is_what_training_finds_likeliest(family):
    voice, prompt = make_voice(family), example(5, 0)
    voice.talker.stop_head.bias.copy_(torch.tensor([99.0, 0.0]))
    codes, stopped = voice.speak(prompt, 4, 0.0, seed=0)
    assert (codes.shape, stopped) == ((4, BOOKS), False)
    seen = []
    voice.talker.register_forward_hook(lambda module, inputs, outputs: seen.append(outputs))
    voice([Example(np.array([*prompt.tokens, *[FRAME] * 4]), np.concatenate([prompt.codes, codes]), 4)])
    assert voice.talker.code_logits(seen[0]).argmax(2).T.tolist() == codes.tolist()


def test_the_seed_decides_the_draws_and_a_stop_leaves_one_frame():
    voice = make_voice()
    voice.talker.stop_head.bias.data = torch.tensor([0.0, 99.0])
    (first, stopped), (again, _), (other, _) = (voice.speak(example(5, 0), 9, 5.0, seed) for seed in (1, 1, 2))
    assert stopped and len(first) == 1 and first.tolist() == again.tolist() != other.tolist()


def test_bridges_exist_only_where_the_widths_differ():
    with torch.device("meta"):
        same, wide = (Talker(TalkerSettings(hidden_size=width), 1024, 12, 1024) for width in (None, 2560))
    assert not [name for name in same.state_dict() if "bridge" in name]
    assert (wide.bridge_in.weight.shape, wide.bridge_out.weight.shape) == ((2560, 1024), (1024, 2560))


def test_a_pass_is_bounded_by_its_padded_tokens_and_by_its_examples():
    examples = [example(length, 1) for length in (1, 9, 1, 49, 1, 1, 7)]
    lengths = [[len(shown.tokens) for shown in held] for held in cut_passes(examples, 21, 3)]
    assert lengths == [[50], [10, 8], [2, 2, 2], [2]]
