"""What every benchmark returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    target: str = ""
    note: str = ""
