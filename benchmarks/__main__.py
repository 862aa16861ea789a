"""Runs the benchmarks, one after the other. Nothing else should run meanwhile."""

import argparse
import importlib
import os
import sys

from benchmarks import gpu, speed
from benchmarks.race import Python, SideFailed

NAMES = [
    "speed",
    "sizes",
    "packing",
    "exchange",
    "sealing",
    "planning",
    "manifests",
    "tokenizing",
    "auditing",
    "ticking",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(NAMES)}; or gpu, which runs only when named")
    add("--workload", action="append", help=f"speed: {', '.join(speed.TARGETS)}; gpu: {', '.join(gpu.TARGETS)}")
    add("--tiny", action="store_true", help="speed, gpu: try the race out on the CPU, with a tiny model, uncompiled")
    add("--shape", action="append", choices=["0.6B", "8B"], help="gpu: only this shape of Qwen3")
    add("--seconds", type=float, default=gpu.BUDGET, help="gpu: the budget of time (default: %(default)s)")
    add("--no-tests", action="store_true", help="gpu: only the race")
    add("--unsloth-python", metavar="PROGRAM", help="gpu: the Python that has Unsloth (default: this one)")
    add("--unsloth-path", metavar="FOLDERS", help="gpu: Unsloth's PYTHONPATH, in place of ours")
    arguments = parser.parse_args()
    names = arguments.names or NAMES
    if unknown := set(names) - {*NAMES, "gpu"}:
        parser.error(f"there is no benchmark {min(unknown)}")
    for name, targets in (("speed", speed.TARGETS), ("gpu", gpu.TARGETS)):
        if name in names and (unknown := set(arguments.workload or []) - set(targets)):
            parser.error(f"{name} has no workload {min(unknown)}; it has {', '.join(targets)}")
    own_path = "" if arguments.unsloth_python else Python().path
    options = {
        "speed": {"only": arguments.workload, "tiny": arguments.tiny},
        "gpu": {
            "only": arguments.workload,
            "shapes": ["tiny"] if arguments.tiny else arguments.shape or ["0.6B", "8B"],
            "budget": arguments.seconds,
            "tests": not arguments.no_tests,
            "unsloth": Python(arguments.unsloth_python or sys.executable, arguments.unsloth_path or own_path),
        },
    }
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in names:
        print(f"\n{name}", flush=True)
        try:
            for figure in importlib.import_module(f"benchmarks.{name}").measure(**options.get(name, {})):
                print(f"  {figure}", flush=True)
        except SideFailed as failure:
            sys.exit(f"error: {name} cannot go on: {failure}")


if __name__ == "__main__":
    main()
