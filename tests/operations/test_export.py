import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.families import WEATHER, calls, says
from support.in_process import command
from support.recipes import write_recipe
from support.tiny import save_tiny_model, shared_tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from sealrun.errors import InputError, SealrunError
from sealrun.models import adapters
from sealrun.models import export as saving
from sealrun.models.loading import load_model
from sealrun.models.lora import add_adapter
from sealrun.operations.export import export, export_model
from sealrun.operations.planning import plan
from sealrun.plans.pins import pin_model
from sealrun.plans.recipe import LoraSettings, ModelSettings

IDS = torch.arange(5, 45)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def train(folder, name="run", **keys):
    command("train", write_recipe(folder, name, **keys))
    return folder / name


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """LoRA on tool calls, over a base whose EOS is not its template's end of turn."""
    folder = tmp_path_factory.mktemp("export")
    tiny_tokenizer(eos_token="<|endoftext|>").save_pretrained(save_tiny_model(folder / "base", eos_token_id=0))
    rows = [{"messages": [says("user", city), calls(city)], "tools": [WEATHER]} for city in "ABCD"]
    return train(folder, rows=rows, model="./base")


def test_an_adapter_and_its_merge_load_plainly_and_act_trained(run, tmp_path):
    assert command("export", run, tmp_path / "adapter", "--json").json["kind"] == "adapter"
    assert "Exported the merged model" in command("export", run / "model", tmp_path / "merged", "--merge").stdout
    adapted = logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    assert not list((tmp_path / "merged").glob("adapter*"))
    torch.testing.assert_close(logits(plain(tmp_path / "merged")), adapted, atol=1e-4, rtol=0)
    assert (adapted - logits(plain(run.parent / "base"))).abs().max() > 0.1


def test_template_stop_ids_and_card_travel_with_the_model(run, tmp_path):
    export(run, tmp_path / "out", merge=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.convert_ids_to_tokens(plain(tmp_path / "out").generation_config.eos_token_id) == [
        "<|im_end|>",
        "<|endoftext|>",
    ]
    prompt = tokenizer.apply_chat_template([says("user", "A")], [WEATHER], add_generation_prompt=True, tokenize=False)
    example = command("inspect", run, "--json").json["examples"][0]
    assert prompt + example["trained_text"] == example["text"] and "get_weather(city)" in prompt
    assert tokenizer.parse_response(example["trained_text"], prefix=prompt)["tool_calls"] == calls("A")["tool_calls"]
    card = (tmp_path / "out" / "README.md").read_text()
    assert plan(run).plan_id in card and "library_name: transformers" in card and str(run.parent) not in card


def test_the_adapter_names_its_base_and_lists_its_layers_in_order(run):
    config = json.loads((run / "model" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(run.parent / "base")
    assert len(config["target_modules"]) >= 7 and config["target_modules"] == sorted(config["target_modules"])


def test_an_adapter_on_a_hub_base_names_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("sealrun.hub.fetch", lambda *_, **__: shared_tiny_model())
    pin = plan(write_recipe(tmp_path)).model
    pin = pin.model_copy(update={"weights": pin.weights.model_copy(update={"name": "org/base", "commit": "a" * 40})})
    adapters.save_adapter(add_adapter(plain(shared_tiny_model()), LoraSettings(), 0), pin, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/base", "a" * 40)


def test_a_run_of_all_weights_exports_whole(tmp_path):
    run = train(tmp_path, lora=None)
    assert export(str(run), str(tmp_path / "out"), merge=True)["kind"] == "whole"
    assert torch.equal(logits(plain(tmp_path / "out")), logits(plain(run / "model")))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_on_lora_saves_one_adapter_over_the_original_base(tmp_path, family):
    layers = {"llama": (["q_proj", "embed_tokens"], ["q_proj", "up_proj"]), "gpt2": (["c_attn"], "all-linear")}[family]
    base = save_tiny_model(tmp_path / "base", family, tie_word_embeddings=False)
    first = train(tmp_path, "first", model="./base", lora={"r": 2, "alpha": 8, "target_modules": layers[0]})
    second = train(tmp_path, "second", model="./first", lora={"r": 3, "alpha": 1.5, "target_modules": layers[1]})
    config = json.loads((second / "model" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(base), 5)
    # An export is compared with the model as it was in memory: the parent merged in, and the new adapter on top.
    assert export(second, tmp_path / "adapter")["largest_difference"] < 1e-4
    joined, parent = (logits(PeftModel.from_pretrained(plain(base), run / "model")) for run in (second, first))
    assert (joined - parent).abs().max() > 0.01
    assert [step.plan_id for step in plan(write_recipe(tmp_path, "third", model="./adapter")).lineage] == [
        plan(first).plan_id,
        plan(second).plan_id,
    ]


def test_a_parent_adapter_that_cannot_be_joined_gives_a_whole_model(tmp_path):
    config = LoraConfig(r=2, use_dora=True, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(plain(shared_tiny_model()), config).save_pretrained(tmp_path / "dora")
    assert export(train(tmp_path, model="./dora"), tmp_path / "out")["kind"] == "whole"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layers", [["q_proj", "lm_head"], ["embed_tokens"], ".*_head"])
def test_lora_on_a_tied_layer_is_refused(layers):
    with pytest.raises(InputError, match=r'"(lm_head|embed_tokens)" shares its weights'):
        add_adapter(plain(shared_tiny_model()), LoraSettings(target_modules=layers), 0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layers", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_a_foreign_adapter_on_a_tied_layer_computes_what_it_does_under_peft(tmp_path, layers):
    adapted = get_peft_model(plain(shared_tiny_model()), LoraConfig(target_modules=layers, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "foreign")
    model = load_model(pin_model(ModelSettings(name=str(tmp_path / "foreign"))), torch.device("cpu"))
    model.save_pretrained(tmp_path / "merged")
    for found in (model, plain(tmp_path / "merged")):
        torch.testing.assert_close(logits(found), logits(adapted), atol=1e-4, rtol=1e-4)


def test_a_merged_export_is_a_model_to_go_on_from(run, tmp_path):
    export(run, tmp_path / "merged", merge=True)
    later = train(tmp_path, model="./merged")
    assert plan(later).lineage[0].plan_id == plan(run).plan_id
    assert export(later, tmp_path / "out")["kind"] == "adapter"


def test_a_run_that_moved_with_its_base_exports(tmp_path):
    save_tiny_model(tmp_path / "here" / "base")
    train(tmp_path / "here", model="./base")
    (tmp_path / "here").rename(tmp_path / "there")
    export(tmp_path / "there" / "run", tmp_path / "out")
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").peft_config["default"].r == 4


def forget_the_adapter(model, folder):
    plain(model.name_or_path).save_pretrained(folder)
    model.generation_config.save_pretrained(folder)


def lose_a_weight(model, folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "norm" not in k}, folder / "model.safetensors")


def lose_the_template(model, folder):
    (folder / "chat_template.jinja").unlink()


def keep_the_bases_stop_ids(model, folder):
    shutil.copy(Path(model.name_or_path) / "generation_config.json", folder)


def cut_the_weights_short(model, folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (forget_the_adapter, "log-probabilities differ"),
        (lose_a_weight, "weights are missing"),
        (lose_the_template, "chat template is another"),
        (keep_the_bases_stop_ids, "stop ids are"),
        (cut_the_weights_short, "does not load"),
    ],
)
def test_a_broken_export_is_caught_and_leaves_nothing(run, tmp_path, monkeypatch, fault, complaint):
    save_whole = saving.save_whole
    monkeypatch.setattr(saving, "save_whole", lambda m, *rest: (save_whole(m, *rest), fault(m, rest[-1])))
    assert complaint in command("export", run, tmp_path / "out", "--merge", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_an_adapter_that_was_saved_wrongly_in_the_first_place_is_caught(tmp_path, monkeypatch):
    def halved(weights, path, metadata):
        save_file({name: tensor / 2 for name, tensor in weights.items()}, path, metadata)

    monkeypatch.setattr("sealrun.models.adapter_files.save_file", halved)
    with pytest.raises(SealrunError, match="log-probabilities differ"):
        export(train(tmp_path), tmp_path / "out")


def test_a_damaged_run_is_not_exported(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "model" / "adapter_model.safetensors").write_bytes(b"")
    assert "adapter_model.safetensors" in command("export", copy, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_and_no_run_is_written_into(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, complaint in [(tmp_path, "never overwritten"), (run / "export", "inside the run")]:
        with pytest.raises(InputError, match=complaint):
            export(run, out)
    with pytest.raises(InputError, match="is not a run"):
        export(shared_tiny_model(), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_base_exports_with_the_template_that_training_would_give_it(run, tmp_path):
    export_model(ModelSettings(name=str(run.parent / "base")), tmp_path / "out", uses_tools=True, template_kwargs={})
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_text() == (run / "model" / name).read_text()
    assert torch.equal(logits(plain(tmp_path / "out")), logits(plain(run.parent / "base")))


def files_that_hold(text, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and str(text).encode() in path.read_bytes()]


def test_a_model_holds_no_path_but_the_one_by_which_peft_finds_a_local_base(run, tmp_path):
    export(run, tmp_path / "merged", merge=True)
    export(run, tmp_path / "adapter")
    assert files_that_hold(tmp_path.parent, tmp_path / "merged") == []
    for folder in (run / "model", tmp_path / "adapter"):
        assert files_that_hold(tmp_path.parent, folder) == ["adapter_config.json"]
        assert files_that_hold(run, folder) == []


def test_an_adapter_that_moved_with_its_base_finds_it(tmp_path):
    save_tiny_model(tmp_path / "here" / "base")
    export(train(tmp_path / "here", model="./base", training={"max_steps": 1}), tmp_path / "here/models/out")
    (tmp_path / "here").rename(tmp_path / "there")
    pin = pin_model(ModelSettings(name=str(tmp_path / "there/models/out")))
    assert pin.weights.name == str(tmp_path / "there/base")


def test_a_step_exports_as_the_model_that_it_was(tmp_path):
    keys = {"training": {"lr_scheduler_type": "constant"}, "checkpoint": {"every_steps": 2, "keep": 3}}
    run = train(tmp_path, **keys)
    short = train(tmp_path, "short", training=keys["training"] | {"max_steps": 2})
    assert "model of step 2" in command("export", f"{run}@2", tmp_path / "early", "--merge").stdout
    export(short, tmp_path / "same", merge=True)
    assert torch.equal(logits(plain(tmp_path / "early")), logits(plain(tmp_path / "same")))
    assert (
        export(f"{run}@2", tmp_path / "adapter")["step"] == 2
        and export(f"{run}@last", tmp_path / "last")["step"] is None
    )
    checkpoint = min((run / "checkpoints").iterdir())
    assert f"{run}@2" in command("export", checkpoint, tmp_path / "out", status=2).stderr
