"""What `init --from` prints."""

import shlex
import textwrap
from collections.abc import Iterator

from sealrun.storage import Json

_WIDTH = 120


def describe_port(result: Json) -> Iterator[str]:
    """What matters most comes last, where a terminal leaves it in sight."""
    from sealrun.plans.faults import show_value

    def ours(line: Json) -> str:
        return f"{line['to']}: {show_value(line['value'])}" + (f"  ({line['note']})" if line["note"] else "")

    absent = [line for line in result["no_equivalent"] if not line["changes_training"]]
    differing = [line for line in result["no_equivalent"] if line["changes_training"]]
    sections = {
        "Mapped": [_wrapped(f"{', '.join(line['keys']):<28} -> {ours(line)}") for line in result["mapped"]],
        f"Not in the file, and set to do as {result['tool']} does": [f"  {ours(line)}" for line in result["defaults"]],
        "Not needed here": _by_reason(result["not_needed"], "key", "  "),
        "No equivalent, and the model learns the same": _by_reason(absent, "key", "  "),
        "No equivalent, and THE MODEL MAY LEARN SOMETHING ELSE": _by_reason(differing, "setting", "! "),
        "To do before training": [textwrap.indent(f"- {step}", "  ") for step in result["to_do"]],
    }
    yield f"Read {result['from']} as a configuration for {result['tool']}."
    for heading, lines in sections.items():
        if lines:
            yield from ("", f"{heading}:", *lines)
    yield ""
    if result["plan_id"] is None:
        yield f"Wrote {result['recipe']}, which does not plan yet."
        yield f"Next: see to the list above, then run sealrun plan {shlex.quote(result['recipe'])}"


def _by_reason(lines: list[Json], name: str, mark: str) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for line in lines:
        reasons.setdefault(line["why"], []).append(line[name])
    return [_wrapped(f"{', '.join(names)}  --  {why}.", mark) for why, names in reasons.items()]


def _wrapped(text: str, mark: str = "  ") -> str:
    return textwrap.TextWrapper(_WIDTH, mark, "      ", break_long_words=False, break_on_hyphens=False).fill(text)
