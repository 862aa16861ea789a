"""Writes the rows of the GRPO example: each SNIPS request, with only the name of its tool as the answer."""

import json
from pathlib import Path

HERE = Path(__file__).parent

if __name__ == "__main__":
    for split in ("train", "dev"):
        with (HERE / f"data/{split}.jsonl").open("rb") as rows, (HERE / f"intents-{split}.jsonl").open("w") as out:
            for line in rows:
                request, answer = json.loads(line)["messages"][-2:]
                name = answer["tool_calls"][0]["function"]["name"]
                print(json.dumps({"prompt": request["content"], "completion": name}), file=out)
