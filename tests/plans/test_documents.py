import pytest

from sealrun.errors import InputError
from sealrun.operations.planning import plan
from sealrun.plans.documents import MAX_BYTES, MAX_DEPTH, MAX_VALUES, override, parse_override, read_document

YAML = "model: ./model\ndataset: train.jsonl\noutput_dir: run\ntraining:\n  learning_rate: 1e-3\nlora: {alpha: 4}\n"
JSON = """{"lora": {"alpha": 4.0}, "training": {"learning_rate": 0.001},
"model": {"name": "model"}, "dataset": ["train.jsonl"], "output_dir": "run"}"""
TOML = 'model = "model"\ndataset = "train.jsonl"\noutput_dir = "run"\nlora.alpha = 4\n[training]\nlearning_rate = 1e-3'


@pytest.mark.parametrize(("name", "text"), [("r.yml", YAML), ("r.json", JSON), ("r.TOML", TOML)], ids=["Y", "J", "T"])
def test_every_format_gives_the_same_plan_also_with_a_bom_and_crlf(project, name, text):
    expected = plan(project.write("recipe.yaml", YAML))
    assert expected.recipe.training.learning_rate == 0.001
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        assert plan(project.write(name, saved)).plan_id == expected.plan_id


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("trainig: {}", 'trainig is not a known key. Did you mean "training"?'),
        ("training: {learning_rat: 1}", 'training.learning_rat is not a known key. Did you mean "learning_rate"?'),
        ("learning_rate: 1", 'Did you mean "training.learning_rate"?'),
        ("training: {save_steps: 1}", 'Did you mean "checkpoint.every_steps"?'),
        ("training.max_steps: 1", "inside its section"),
        ("chat_template_kwargs: {enable_thinking: 1}", "chat_template_kwargs.enable_thinking is 1. It must be true or"),
        (
            "evaluation: {dataset: {hub: a/b, fils: x}}",
            'evaluation.dataset.fils is not a known key. Did you mean "files"',
        ),
        ("1: a", "1 is not a known key"),
        ("stages[0]: a", "stages[0] is not a known key"),
        ("training: {max_steps: true}", "training.max_steps is true. It must be a whole number."),
        ("training: {learning_rate: true}", "training.learning_rate is true. It must be a number."),
        ("training: {learning_rate: .nan}", "training.learning_rate is NaN. It must be a finite number."),
        ("training: {learning_rate: '1e-3'}", 'training.learning_rate is "1e-3". It must be a number.'),
        ("training: {bf16: yes}", 'training.bf16 is "yes". It must be true or false.'),
        ("training: {max_steps: 0}", "training.max_steps is 0. It must be greater than or equal to 1."),
        ("lora: {dropout: 1}", "lora.dropout is 1. It must be less than 1."),
        ("lora: {target_modules: []}", "lora.target_modules is []. It must not be empty."),
        ("evaluation: {dataset: [1]}", "evaluation.dataset.0 is 1. It must be text"),
        ("method: ppo", "It must be 'sft', 'grpo'"),
        ("schema_version: 2", "schema_version is 2"),
        ("method: [sft]", "It must be 'sft', 'grpo', 'dpo', 'kto', 'pretrain' or 'speech'."),
        ("runtime: {compile: yes}", "runtime.compile is \"yes\". It must be 'auto', true or false."),
        ("runtime: {compile: 1}", "runtime.compile is 1. It must be 'auto', true or false."),
        ("runtime: {deterministic: auto}", 'runtime.deterministic is "auto". It must be true or false.'),
        ("training: {global_batch_size: 4, gradient_accumulation_steps: 2}", "both give the batch"),
        ("training: {num_generations: 4}", "training.num_generations belongs to method grpo"),
        ("evaluation: {scorer: exact}", "give either dataset (a file) or split"),
        ("stages: [{name: a, dataset: train.jsonl}]", "give either dataset (one stage) or stages"),
        ("data: {tools: ~no-such-user/tools.json}", "data.tools: the path cannot be followed"),
        ("seed: 1\nseed: 1", 'line 5: repeated key "seed"'),
        ("lora:\n\tr: 4", "line 5"),
        ("---\nseed: 1", "second document"),
        ("seed: !!bool x", "not valid YAML"),
        ("seed: !!python/name:os.getcwd ''", "could not determine a constructor"),
    ],
)
def test_a_bad_recipe_is_refused_in_one_line_that_names_the_key(project, more, words):
    (message,) = project.refusal(more).splitlines()
    assert "recipe.yaml" in message and words in message


def test_all_faults_are_reported_at_once(project):
    assert len(project.refusal("seed: -1\nlora: {r: 0, q: 1}", "output_dir=").splitlines()) == 4


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("r.json", '{"lora": {"r": 1, "r": 1}}', 'the key "r" is repeated'),
        ("r.toml", "seed = 1\nseed = 1\n", 'line 2: repeated key "seed"'),
        ("r.json", JSON.replace("0.001", "NaN"), "finite number"),
        ("r.toml", TOML.replace("1e-3", "nan"), "finite number"),
        ("r.json", '{"seed": 1,}', "line 1"),
        ("r.yaml", "seed:\xa01\nmodel: a".encode(), "line 1 has a tab or a no-break space"),
        ("r.yaml", "seed: 1\n# café".encode("cp1252"), "line 2: the text is not UTF-8"),
        ("r.yaml", "", "must hold keys"),
        ("r.ini", YAML, "format is not known"),
        ("r.yaml", "#" * (MAX_BYTES + 1), f"limit is {MAX_BYTES:,}"),
        ("r.yaml", "a: " + "[" * 99 + "]" * 99, f"limit of {MAX_DEPTH} levels"),
        ("r.json", '{"a": ' + "[" * 600 + "]" * 600 + "}", f"limit of {MAX_DEPTH} levels"),
        ("r.json", "[" * 100_000, f"limit of {MAX_DEPTH} levels"),
        ("r.toml", "a." * 99 + "a = 1", f"limit of {MAX_DEPTH} levels"),
        ("r.yaml", "a: &a [*a]", "inside itself"),
        ("r.yaml", "a: &a " + "x" * 10_000 + "\nb: [" + "*a," * 200 + "]", f"limit of {MAX_VALUES:,} values"),
        ("r.yaml", "0: &0 [a]\n" + "".join(f"{n + 1}: &{n + 1} [*{n}, *{n}]\n" for n in range(30)), "aliases"),
        (
            "r.yaml",
            "0: &0 {a: 1}\n" + "".join(f"{n + 1}: &{n + 1} {{<<: [*{n}, *{n}]}}\n" for n in range(30)),
            "aliases",
        ),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_bad_or_oversized_file_is_refused(project, name, content, words):
    with pytest.raises(InputError) as caught:
        plan(project.write(name, content))
    assert name in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("40", 40),
        ("true", True),
        ("null", None),
        ("[a, 1]", ["a", 1]),
        ("{r: 4}", {"r": 4}),
        ("'40'", "40"),
        ("no", "no"),
        ("1.2.3", "1.2.3"),
        ("2025-01-02", "2025-01-02"),
        ("*.jsonl", "*.jsonl"),
        ("Rule #1: x=y", "Rule #1: x=y"),
    ],
)
def test_set_reads_numbers_and_lists_and_leaves_other_text_as_typed(text, value):
    assert parse_override(f"a.b={text}") == ("a.b", value)


def test_set_gives_the_plan_of_the_edited_recipe(project):
    edited = project.plan("lora: {r: 4}\ntraining: {max_steps: 3}")
    assert project.plan("", "lora.r=4", "training.max_steps=9", "training.max_steps=3").plan_id == edited.plan_id
    assert project.plan("lora: {r: 4}", "lora=null", "model.allow_download=true").plan_id == project.plan().plan_id


def test_set_changes_one_place_of_an_alias(project):
    document = read_document(project.write("r.yaml", "stages: [&a {epochs: 1}, *a]"))
    assert override(document, ["stages.1.epochs=2"]) == {"stages": [{"epochs": 1}, {"epochs": 2}]}
    assert document == {"stages": [{"epochs": 1}] * 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed", "key=value"),
        ("a..b=1", "not a key"),
        ("seed=[", "valid YAML"),
        ("dataset.x=1", "cannot be set"),
        ("training.max_step=1", 'Did you mean "max_steps"?'),
    ],
)
def test_a_bad_override_is_refused(project, text, words):
    assert words in project.refusal("", text)
