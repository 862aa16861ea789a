"""Tiny pretraining recipes, and the plain loops that they are held to."""

import copy
import math
import random

import torch
from safetensors.torch import load_file

from sealrun.data.order import Order
from sealrun.models.loading import load_model
from sealrun.operations import planning, training
from sealrun.plans.inputs import planned_inputs
from support.recipes import write_recipe, write_rows
from support.tiny import shared_tiny_model, tiny_config, tiny_tokenizer

WINDOW = 8
EPSILON = 1e-6
"""Adam turns a rounding error in a gradient near zero into a step of error × rate / ε. At the default of 1e-8 that
puts a few weights of the plain loop itself more than 1e-5 from its own result in fp64."""


def documents(count, seed=0):
    words = random.Random(seed)
    return [" ".join(words.choices(["to", "be", "or", "not", "così"], k=words.randint(1, 12))) for _ in range(count)]


def pretrain_recipe(folder, name="run", family="llama", config=None, **keys):
    """Trains fresh weights on documents(30), and evaluates on documents(5, seed=1)."""
    write_rows(folder / "dev.jsonl", [{"text": text} for text in documents(5, seed=1)])
    defaults = {
        "method": "pretrain",
        "model": {"config": tiny_config(family, **config or {}), "tokenizer": str(shared_tiny_model())},
        "rows": [{"text": text} for text in documents(30)],
        "lora": None,
        "evaluation": {"dataset": "dev.jsonl"},
    }
    steps = {"max_length": WINDOW, "global_batch_size": 8, "learning_rate": 2e-3, "weight_decay": 0.5}
    steps["adam_epsilon"] = EPSILON
    return write_recipe(folder, name, training=steps | keys.pop("training", {}), **defaults | keys)


def run(recipe, **options):
    return training.train(planning.plan(recipe), **options)


def token_row(texts):
    tokenizer = tiny_tokenizer()
    return torch.tensor(tokenizer.encode(tokenizer.eos_token.join(["", *texts, ""])))


def mean_loss(model, windows):
    logits = model(windows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def held_out_loss(model, texts=None):
    ids = token_row(texts or documents(5, seed=1))
    windows = [ids[start : start + WINDOW + 1] for start in range(0, len(ids) - 1, WINDOW)]
    return sum(mean_loss(model, window[None]).item() * (len(window) - 1) for window in windows) / (len(ids) - 1)


def mixing_matrix(topology, count, turn):
    if topology == "complete" or count == 1:
        return torch.full((count, count), 1 / count)
    matrix = torch.eye(count) / 2
    for worker in range(count):
        if topology == "one_peer_ring":
            peer = worker + 1 if turn % 2 else worker - 1
        else:
            peer = worker - 2 ** (turn % math.ceil(math.log2(count)))
        matrix[worker, peer % count] += 1 / 2
    return matrix


def separate_models(recipe):
    """The method as it is defined, on N models with an optimizer each. Returns them, and each update's mean loss."""
    plan = planning.plan(recipe)
    settings, gossip = plan.recipe.training, plan.recipe.decentralized
    count, updates, batch = gossip.num_models if gossip else 1, plan.total_updates, plan.global_batch_size
    first = load_model(plan.model, torch.device("cpu"), plan.recipe.seed)
    models = [copy.deepcopy(first) for _ in range(count)]
    optimizers = [
        torch.optim.AdamW(_decay_groups(model, settings.weight_decay), eps=settings.adam_epsilon) for model in models
    ]
    windows = token_row(documents(30)).unfold(0, WINDOW + 1, WINDOW)
    places = range(plan.stages[0].presentations)
    order = Order(planned_inputs(plan).stages[0], plan.recipe.seed, 0, [len(windows)]).update(places)
    rates, losses = [settings.learning_rate * (1 - turn / updates) for turn in range(updates)], []
    for turn, rate in enumerate(rates):
        shown = windows[order[turn * batch : (turn + 1) * batch]]
        own = [mean_loss(model, shown[worker::count]) for worker, model in enumerate(models)]
        losses.append(torch.stack(own).mean().item())
        for model, loss in zip(models, own, strict=True):
            model.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm or math.inf)
        if gossip and gossip.scheme == "awc":
            _mix(models, gossip, turn, rates)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        if gossip and gossip.scheme == "atc":
            _mix(models, gossip, turn, rates)
    return models, losses


def distance_from_saved(models, run_folder):
    """The largest difference of any weight of any worker from the run's last checkpoint."""
    saved = {}
    for path in max(run_folder.glob("checkpoints/step-*")).glob("*.safetensors"):
        saved |= load_file(path)
    return max(
        (saved[f"worker-{worker}/weight/model.{name}"] - value).abs().max().item()
        for worker, model in enumerate(models)
        for name, value in model.named_parameters()
    )


def _decay_groups(model, decay):
    return [{"params": [value], "weight_decay": decay * (value.dim() >= 2)} for value in model.parameters()]


@torch.no_grad()
def _mix(models, gossip, turn, rates):
    matrix = mixing_matrix(gossip.topology, len(models), turn)
    if (adaptive := gossip.adaptive_consensus) and turn >= (start := math.ceil(adaptive.start_frac * len(rates))):
        gamma = (rates[turn] / max(rates[start:])) ** adaptive.p
        matrix = gamma * matrix + (1 - gamma) * torch.eye(len(models))
    for twins in zip(*(model.parameters() for model in models), strict=True):
        for value, mixed in zip(twins, torch.tensordot(matrix, torch.stack(twins), 1), strict=True):
            value.copy_(mixed)
