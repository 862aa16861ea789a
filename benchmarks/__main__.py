"""Runs the benchmarks, one after the other. Nothing else should run meanwhile."""

import argparse
import importlib
import os

NAMES = ["speed", "packing", "sealing", "planning", "auditing", "ticking"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(NAMES)}")
    parser.add_argument("--cuda", action="store_true", help="speed: in bf16, on a random model of Qwen3-0.6B's shape")
    parser.add_argument("--workload", action="append", help="speed: only tools-sft, math-sft, tools-grpo or greedy")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in arguments.names or NAMES:
        options = {"cuda": arguments.cuda, "only": arguments.workload} if name == "speed" else {}
        print(f"\n{name}", flush=True)
        for figure in importlib.import_module(f"benchmarks.{name}").measure(**options):
            target = f"  (target: {figure.target})" if figure.target else ""
            print(f"  {figure.name}: {figure.value:.3g} {figure.unit}{target}  {figure.note}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
