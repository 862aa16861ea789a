"""Finds llama.cpp's programs, and runs them."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from sealrun.errors import InputError, SealrunError, near_miss, needs_extra

HOME = "SEALRUN_LLAMA_CPP"
_CONVERTER = "convert_hf_to_gguf.py"
_CONVERTED = ("f32", "f16", "bf16", "q8_0")
_QUANTIZED = (
    *("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "iq3_s", "iq3_m", "iq4_nl", "iq4_xs"),
)
"""Those that need no importance matrix."""
GET_PROGRAMS = (
    f"Install llama.cpp (`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`), or build it in ${HOME}."
)


@dataclass(frozen=True)
class LlamaCpp:
    """What it takes to write, and to try, one type of GGUF."""

    kind: str
    converter: Path
    quantizer: str | None
    """None if the converter writes the type itself."""
    server: str | None

    @classmethod
    def find(cls, kind: str) -> "LlamaCpp":
        if kind.lower() not in (known := _CONVERTED + _QUANTIZED):
            raise InputError(f'--gguf: "{kind}" is not a type that Sealrun writes. {near_miss(kind, known)}')
        kind, home = kind.lower(), os.environ.get(HOME)
        first = [Path(home).expanduser().absolute() / part for part in ("", "build/bin")] if home else []
        path = os.pathsep.join([*map(str, first), *os.get_exec_path()])
        if not (converter := shutil.which(_CONVERTER, os.R_OK, path)):
            raise InputError(
                f"--gguf needs llama.cpp's {_CONVERTER}, which is not {f'in {home} or ' if home else ''}on PATH. "
                "It comes with llama.cpp's source:\n"
                "  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
                f'  export {HOME}="$PWD/llama.cpp"'
            )
        with needs_extra("gguf", "llama.cpp's converter"):
            import_module("sentencepiece")
        quantizer = shutil.which("llama-quantize", path=path) if kind in _QUANTIZED else None
        if kind in _QUANTIZED and not quantizer:
            raise InputError(
                f"--gguf {kind} needs llama-quantize, which is not on PATH.\n"
                f"{GET_PROGRAMS} These types need only the converter: {', '.join(_CONVERTED)}."
            )
        return cls(kind, Path(converter).resolve(), quantizer, shutil.which("llama-server", path=path))

    def convert(self, model: Path, metadata: Path, out: Path) -> None:
        """What is to be quantised goes by way of f32, so that it is rounded once."""
        first, kind = (model / "wide.gguf", "f32") if self.quantizer else (out, self.kind)
        options: list[str | Path] = ["--outtype", kind, "--outfile", first, "--metadata", metadata]
        _run(_CONVERTER, sys.executable, self.converter, model, *options)
        if self.quantizer:
            _run("llama-quantize", self.quantizer, first, out, self.kind.upper())
        if not out.is_file():
            raise SealrunError(f"{self.converter} wrote no file. Set {HOME} to a whole copy of llama.cpp's source.")


def _run(name: str, *command: str | Path) -> None:
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, errors="replace", **quiet)  # type: ignore[call-overload]
    if done.returncode:
        ending = "".join(f"  {line[:300]}\n" for line in done.stdout.strip().splitlines()[-5:])
        raise SealrunError(
            f"llama.cpp's {name} failed with status {done.returncode}, so nothing was written:\n{ending}"
            "Check the free space. If it does not know this model or tokenizer, update llama.cpp, or leave out --gguf."
        )
