"""The talker: a small causal transformer over the places of one frame, with no memory between frames."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sealrun.errors import InputError
from sealrun.plans.speech import TalkerSettings

GO_ON, STOP = 0, 1
_INITIAL_SPREAD = 0.02


class Talker(nn.Module):
    """Place 0 is the backbone's state, and place k the embedding of code k − 1. Place k predicts code k."""

    def __init__(self, settings: TalkerSettings, backbone_width: int, codebooks: int, codebook_size: int) -> None:
        super().__init__()
        width = settings.hidden_size or backbone_width
        inner = settings.intermediate_size or 4 * width
        heads = settings.num_attention_heads or math.gcd(width, max(width // 64, 1))
        if width % heads:
            raise InputError(f"speech.talker.num_attention_heads is {heads}. Give a divisor of its width, {width:,}.")
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
        self.settings = settings.model_copy(update=sizes)
        # One table for each codebook. It embeds for the backbone and for the talker, and is the head as well.
        self.tables = nn.Parameter(torch.empty(codebooks, codebook_size, backbone_width))
        self.places = nn.Parameter(torch.empty(codebooks, width))
        bridged = width != backbone_width
        self.bridge_in = nn.Linear(backbone_width, width, bias=False) if bridged else nn.Identity()
        self.blocks = nn.Sequential(*(_Block(width, inner, heads) for _ in range(settings.num_hidden_layers)))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.bridge_out = nn.Linear(width, backbone_width, bias=False) if bridged else nn.Identity()
        self.stop_head = nn.Linear(width, 2)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=_INITIAL_SPREAD)

    def embed(self, codes: Tensor) -> Tensor:
        """The first k codes of each frame, [frames, k], give [frames, k, backbone width]."""
        starts = torch.arange(codes.shape[1], device=codes.device) * self.tables.shape[1]
        return functional.embedding(codes + starts, self.tables.flatten(0, 1))

    def forward(self, states: Tensor, codes: Tensor) -> Tensor:
        """[frames, backbone width] and [frames, k] give the states of places 0 to k, [frames, k + 1, width]."""
        inputs = self.bridge_in(torch.cat([states[:, None], self.embed(codes)], dim=1))
        outputs: Tensor = self.norm(self.blocks(inputs + self.places[: inputs.shape[1]]))
        return outputs

    def code_logits(self, outputs: Tensor, first: int = 0) -> Tensor:
        """The states of k places from `first` on, [frames, k, width], give [k, frames, codebook size]."""
        tables = self.tables if outputs.shape[1] == len(self.tables) else self.tables[first : first + outputs.shape[1]]
        return torch.bmm(self.bridge_out(outputs).transpose(0, 1), tables.mT).float()

    def stop_logits(self, outputs: Tensor) -> Tensor:
        logits: Tensor = self.stop_head(outputs[:, 0])
        return logits.float()


class _Block(nn.Module):
    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.gate_and_up = nn.Linear(width, 2 * inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(states)).unflatten(2, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each [frames, heads, places, head width]
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(states)).chunk(2, dim=2)
        outputs: Tensor = states + self.down(functional.silu(gate) * up)
        return outputs
