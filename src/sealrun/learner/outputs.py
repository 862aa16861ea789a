"""Reads what steps put out."""

import json
from pathlib import Path
from typing import Any

from sealrun.errors import SealrunError
from sealrun.storage import Json, hash_file


def checked(home: Path, reference: Json) -> Path:
    path: Path = home / reference["file"]
    if not path.is_file() or hash_file(path) != reference["sha256"]:
        raise SealrunError(f"{path} is missing, or no longer matches its receipt. Restore it from a copy.")
    return path


def read_lines(home: Path, reference: Json) -> list[Any]:
    return [json.loads(line) for line in checked(home, reference).read_bytes().splitlines()]
