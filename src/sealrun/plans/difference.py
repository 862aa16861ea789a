"""Says how two plans, or two environments, differ."""

import json
import re
from typing import Any

from sealrun.addresses import scrubbed
from sealrun.storage import Json


def flatten(value: Any, key: str = "") -> Json:
    """Every value under its dotted key. Lists of sections are numbered, other lists stay whole."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {str(place): item for place, item in enumerate(value)}
    if not isinstance(value, dict) or not value:
        return {key: value} if key else {}
    flat: Json = {}
    for name, item in value.items():
        flat |= flatten(item, f"{key}.{name}" if key else name)
    return flat


def differences(old: Json, new: Json) -> list[str]:
    before, after = flatten(old), flatten(new)
    return [
        f"{key}: {_show(before, key)} -> {_show(after, key)}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key, {}) != after.get(key, {})
    ]


def execution_changes(old: Json, new: Json) -> list[str]:
    """Those that can change the bits. Where updates are cut into shares, the count of workers cannot."""
    same = {"workers" if "shares" in old and "shares" in new else "shares": None}
    return differences(old | same, new | same)


def _show(values: Json, key: str) -> str:
    if key not in values:
        return "(default)"
    value = scrubbed(values[key])
    if isinstance(value, str):
        return value[:12] if re.fullmatch("[0-9a-f]{40,}", value) else value
    return json.dumps(value, ensure_ascii=False)
