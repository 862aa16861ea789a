"""Reads, converts and writes sound."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sealrun.data.records import RowError
from sealrun.errors import needs_extra
from sealrun.storage import staged

if TYPE_CHECKING:  # checking any recipe imports this module, and must be quick
    import numpy as np

_FORMATS = {"WAV", "WAVEX", "RF64", "FLAC"}
"""All lossless, so that every decoder gives the same samples."""
_UNKNOWN_SIZE = 0x7FFF0000
"""A WAV that was written to a pipe claims at least this many bytes."""


@dataclass(frozen=True)
class Sound:
    samples: "np.ndarray"
    """float32, [channels, samples]"""
    rate: int

    @property
    def length(self) -> int:
        return int(self.samples.shape[1])

    @property
    def sha256(self) -> str:
        """Of the samples, so the same for a WAV and its FLAC."""
        digest = hashlib.sha256(f"{self.rate} {self.samples.shape}".encode())
        digest.update(self.samples.astype("<f4", order="C", copy=False).data)
        return digest.hexdigest()

    def converted(self, rate: int, channels: int) -> "Sound":
        import numpy as np
        from scipy.signal import resample_poly

        samples = self.samples if len(self.samples) == channels else self.samples.mean(0, keepdims=True)
        if rate != self.rate:
            samples = resample_poly(samples, rate, self.rate, axis=1)
        return Sound(np.broadcast_to(samples, (channels, samples.shape[1])).astype(np.float32), rate)


def read_sound(path: Path) -> Sound:
    """Decodes all of it, or raises RowError."""
    import numpy as np

    soundfile = _soundfile()
    try:
        if not path.is_file():
            raise RowError(f"there is no file {path}. Check the path; a row's is relative to the file of rows.")
        with path.open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            if file.format not in _FORMATS:
                raise RowError(f"{path} is {file.format} audio. Convert it to WAV or FLAC.")
            # libsndfile reads what is left of a WAV, and tells only its log that there should be more.
            claim = re.search(r"^data *: (\d+) \(should be (\d+)", file.extra_info, re.MULTILINE)
            sound = Sound(file.read(dtype="float32", always_2d=True).T, file.samplerate)
            if sound.length < file.frames or (claim and int(claim[2]) < int(claim[1]) < _UNKNOWN_SIZE):
                raise RowError(f"{path} is cut short. Copy it again, or leave the row out.")
    except (OSError, ValueError, MemoryError, soundfile.SoundFileError) as error:
        cause = str(getattr(error, "error_string", None) or getattr(error, "strerror", None) or error).rstrip(".")
        raise RowError(f"{path} cannot be read as WAV or FLAC ({cause}). Replace it, or leave the row out.") from None
    if not sound.samples.any():
        raise RowError(f"{path} is {'all silence' if sound.length else 'empty'}. Replace it, or leave the row out.")
    if not np.isfinite(sound.samples).all():
        raise RowError(f"{path} holds samples that are not finite. Replace it, or leave the row out.")
    return sound


def write_sound(path: Path, sound: Sound) -> None:
    """As 16-bit WAV or FLAC, by its suffix."""
    with staged(path) as partial, partial.open("wb") as file:
        _soundfile().write(file, sound.samples.T.clip(-1, 1), sound.rate, "PCM_16", format=path.suffix[1:].upper())


def _soundfile() -> Any:
    with needs_extra("speech", "Audio"):
        import soundfile
    return soundfile
