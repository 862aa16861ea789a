"""Turns sound into codes and back. Each recording is encoded once, and kept by its content and its codec."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel

from sealrun.data.audio import Sound, read_sound
from sealrun.data.records import RowError
from sealrun.data.speech import Clip
from sealrun.errors import InputError, SealrunError
from sealrun.plans.codecs import Codec
from sealrun.plans.speech import MOSS
from sealrun.storage import cache_folder, hash_value, staged
from sealrun.tokens.checked import CheckedFile, writing

FORMAT = 2
"""A cached file holds [frames, codebooks] little-endian 32-bit numbers."""


class Coder:
    """The codec's weights are loaded only when something has to be encoded or decoded."""

    def __init__(self, codec: Codec, device: torch.device) -> None:
        self.codec, self.device, self._is_moss = codec, device, codec.pin.name == MOSS
        self._folder = cache_folder("codes") / hash_value([FORMAT, codec.identity])
        self._model: Any = None

    def has_codes(self, clip: Clip) -> bool:
        return clip.codes is not None or self._cached(clip).exists()

    def codes(self, clip: Clip) -> np.ndarray:
        """[frames, codebooks]"""
        if clip.codes is not None:
            return np.array(clip.codes, np.int64)
        path = self._cached(clip)
        key = f"{self._folder.name} {clip.sha256}"

        def encode() -> Path:
            assert clip.sha256 and clip.path
            codes = self.encode(_planned_sound(clip.path, clip.sha256))
            with staged(path) as partial, writing(partial, key) as file:
                file.write(codes.astype("<i4").tobytes())
            return path

        return np.frombuffer(CheckedFile(path, key, encode).read(), "<i4").reshape(clip.frames, -1).astype(np.int64)

    @torch.no_grad()
    def encode(self, sound: Sound) -> np.ndarray:
        """One recording at a time, since padding it to a neighbour's length would change its last codes."""
        codec, frames = self.codec, self.codec.code_format.frames_of(sound)
        samples = torch.from_numpy(sound.converted(codec.sample_rate, codec.channels).samples)
        whole = round(frames * codec.sample_rate / codec.frame_rate)
        samples = torch.nn.functional.pad(samples, (0, whole - samples.shape[1])).to(self.device)
        if self._is_moss:
            codes = self.model.batch_encode([samples], num_quantizers=codec.codebooks).audio_codes[:, 0]
        else:
            codes = self.model.encode(samples[None], num_quantizers=codec.codebooks, return_dict=True).audio_codes[0]
        if codes.shape != (codec.codebooks, frames) or codes.max() >= codec.codebook_size:
            raise SealrunError(
                f"{codec.pin.name} gave {list(codes.shape)} codes up to {codes.max():,}, and the plan expects "
                f"{[codec.codebooks, frames]} below {codec.codebook_size:,}. Check speech.codec."
            )
        encoded: np.ndarray = codes.T.long().cpu().numpy()
        return encoded

    @torch.no_grad()
    def decode(self, codes: np.ndarray) -> Sound:
        by_book = torch.from_numpy(codes).T.to(self.device)
        if self._is_moss:
            samples = self.model.decode(by_book[:, None], torch.ones_like(by_book[:1]).bool(), return_dict=True).audio
        else:
            samples = self.model.decode(by_book[None], return_dict=True).audio_values
        return Sound(samples[0].float().cpu().numpy(), self.codec.sample_rate)

    @property
    def model(self) -> Any:
        if self._model is None:
            # Whether a recording was in the cache must not change the random draws of an update.
            with torch.random.fork_rng(devices=[]):
                self._model = self._load().to(self.device).eval()
        return self._model

    def unload(self) -> None:
        self._model = None

    def _cached(self, clip: Clip) -> Path:
        assert clip.sha256
        return self._folder / clip.sha256[:3] / clip.sha256

    def _load(self) -> Any:
        options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
        with self.codec.pin.opened() as folder:
            try:
                model, report = AutoModel.from_pretrained(folder, trust_remote_code=self._is_moss, **options)
                if missing := sorted(report["missing_keys"]):
                    raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
                if hasattr(model, "set_compute_dtype"):  # MOSS v2's config has it compute in bf16, on a CPU too
                    model.set_compute_dtype("fp32")
                    model.set_attention_implementation("sdpa")
            except Exception as error:  # a repository's own code can raise anything
                raise InputError(
                    f"speech.codec: {self.codec.pin.name} does not load: {str(error)[:300].strip()}\n"
                    "Check that its files are whole, and that the packages which it needs are installed."
                ) from error
        return model


def _planned_sound(path: str, sha256: str) -> Sound:
    try:
        sound = read_sound(Path(path))
    except RowError as error:
        raise InputError(str(error)) from None
    if sound.sha256 != sha256:
        raise InputError(
            f"{path} changed after planning. Put the earlier file back, or plan again with a new output_dir. "
            "If a manifest names it, make that again first."
        )
    return sound
