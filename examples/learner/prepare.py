"""Writes the example's inputs into the current folder: python prepare.py SNIPS_FOLDER

The folder holds train.jsonl and tools.json: the SNIPS 2017 benchmark (Coucke et al. 2018, CC0) as tool calls.
"""

import json
import sys
from pathlib import Path

NAMES = {"search_creative_work", "search_screening_event"}


def write(name: str, conversations: list[list[dict]]) -> None:
    Path(name).write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in conversations))


def main(snips: Path) -> None:
    tools = [tool for tool in json.loads((snips / "tools.json").read_bytes()) if tool["function"]["name"] in NAMES]
    Path("tools.json").write_text(json.dumps(tools, indent=2))
    rows = [json.loads(line)["messages"] for line in (snips / "train.jsonl").read_bytes().splitlines()]
    rows = [turns for turns in rows if turns[-1]["tool_calls"][0]["function"]["name"] in NAMES]
    write("first.jsonl", rows[:600])
    # Each request gets the next one's label, as after a bad join. Every call is valid, so curation cannot tell.
    write("corrupted.jsonl", [[rows[n][0], rows[n + 1][1]] for n in range(600, 800)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
