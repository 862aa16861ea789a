import pytest


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("training: {per_device_eval_batch_size: 4}", "no need of that: work is cut into passes"),
        ("evaluation: {split: 0.1, batch_size: 4}", "no need of that: work is cut into passes"),
        ("chat_template: chatml", "no equivalent: the model's own chat template is used"),
        ("training: {packing: true}", "rows are never padded"),
        ("training: {neftune_noise_alpha: 5}", "no equivalent: no noise"),
        ("training: {dataloader_num_workers: 4}", "no need of that"),
        ("training: {warmup_ratio: 0.1}", 'Did you mean "training.warmup_steps"? A value below 1 is a share'),
        ("training: {cutoff_len: 4}", 'Did you mean "training.max_length"?'),
        ("lora: {lora_alpha: 4}", 'Did you mean "lora.alpha"?'),
        ("lora: {rank: 4}", 'Did you mean "lora.r"?'),
        ("lora: {bias: none}", "trains no biases"),
        ("checkpoint: {total_limit: 2}", 'Did you mean "checkpoint.keep"?'),
        ("evaluation: {datasets: a.jsonl}", 'Did you mean "dataset"?'),
        ("evaluation: {split: 0.1, max_row: 1}", 'Did you mean "max_rows"?'),
        ("training: {zebra: 1}", "docs/recipe.md lists"),
        ("lora: {zebra: 1}", "Choose from: alpha, dropout"),
    ],
)
def test_another_tools_key_gets_the_hint_of_the_porting_table(project, more, words):
    (line,) = project.refusal(more).splitlines()
    assert words in line and "per_device_train" not in line and "chat_template_kwargs" not in line


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("lr: 1\nmax_steps: 2", 'lr and max_steps are not known keys. Did you mean "training.learning_rate" and "tr'),
        ("training: {tf32: true, flash_attention: true, use_liger_kernel: true}", "tf32, training.flash_attention and"),
        ("training: {bf16: yes, use_cpu: no}", 'is "yes" and training.use_cpu is "no". Each must be true or false.'),
    ],
)
def test_faults_of_one_cause_share_a_line(project, more, words):
    (line,) = project.refusal(more).splitlines()
    assert words in line


def test_many_keys_of_another_tool_point_to_porting(project):
    message = project.refusal("lr: 1\nlora_r: 2\npacking: true\nsave_steps: 2\nnum_epochs: 1")
    assert "sealrun init --from" in message.splitlines()[-1]
