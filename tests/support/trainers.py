"""Somebody's own Trainer script: a tiny model with dropout, on 10 rows, for 3 epochs of 3 updates."""

import json
import os
import random
import signal
import time
from pathlib import Path

import peft
import transformers
from datasets import Dataset

import sealrun
from sealrun.training.weights import hash_weights
from support.tiny import tiny_model


def rows(count=10, start=0):
    ids = [[(n * place + 3) % 250 for place in range(8)] for n in range(start, start + count)]
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


def make_trainer(output, *callbacks, lora=False, dataset=None, **changes):
    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 0.02, "save_steps": 2, "logging_steps": 1, "disable_tqdm": True, "use_cpu": True}
    model = tiny_model(attention_dropout=0.2, num_hidden_layers=1)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2))
    arguments = transformers.TrainingArguments(str(output), **settings | changes)
    data = {"train_dataset": dataset or rows(), "eval_dataset": rows(2, start=9)}
    return transformers.Trainer(model, arguments, callbacks=list(callbacks), **data)


def weights(trainer):
    return hash_weights({name: value for name, value in trainer.model.named_parameters() if value.requires_grad})


class After(transformers.TrainerCallback):
    """Does something when an update has ended."""

    def __init__(self, step, action=lambda: signal.raise_signal(signal.SIGUSR1)):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            self.action()


class KilledWhileSaving(transformers.TrainerCallback):
    def on_save(self, args, state, control, **others):
        if state.global_step == 4:
            Path(args.output_dir, "checkpoint-4/optimizer.pt").write_bytes(b"PK")
            os.kill(os.getpid(), signal.SIGKILL)


class Evidence(transformers.TrainerCallback):
    """Notes each update in a file that it never flushes, from a state that it sets anew when training begins."""

    def __init__(self, path, mode="a"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self.file = Path(path).open(mode, encoding="utf-8", newline="")  # noqa: SIM115
        self.file.write("step,draw,sum\r\n")
        self.state = {"draws": random.Random(os.environ.get("RANK", "0")), "sum": 0.0}

    def on_train_begin(self, *arguments, **others):
        self.state["sum"] = 0.0

    def on_step_end(self, args, state, control, **others):
        self.state["sum"] += (draw := self.state["draws"].random())
        self.file.write(f"{state.global_step},{draw},\u03a3 {self.state['sum']}\r\n")


def main(arguments):
    """Takes output_dir and a JSON object of changes. With `wait`, it makes a file after update 1 and waits on it."""
    output, changes = Path(arguments[0]), json.loads(arguments[1])
    callbacks = [KilledWhileSaving()] if changes.pop("kill", False) else []
    if gate := changes.pop("wait", None):
        callbacks.append(After(1, lambda: _wait(Path(f"{gate}{os.environ.get('RANK', '')}"))))
    seal = changes.pop("seal", {})
    if path := changes.pop("evidence", None):
        callbacks.insert(0, evidence := Evidence(path := path.format(rank=os.environ.get("RANK", 0))))
        seal |= {"appends": [path], "state": evidence.state}
    if step := changes.pop("die_after", None):
        callbacks.append(After(step, lambda: (evidence.file.flush(), os.kill(os.getpid(), signal.SIGKILL))))
    if (step := changes.pop("dawdle_after", None)) and "SLURM_RESTART_COUNT" not in os.environ:
        callbacks += [After(each, lambda: time.sleep(2)) for each in range(step, 100)]
    trainer = make_trainer(output, *callbacks, **changes)
    sealrun.SealCallback(trainer, **seal)
    trainer.train()
    print("weights", weights(trainer))


def _wait(gate):
    gate.touch()
    while gate.exists():
        time.sleep(0.005)
