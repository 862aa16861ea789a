"""What every benchmark returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # without one, the note says all
    unit: str = ""
    target: str = ""
    note: str = ""

    def __str__(self) -> str:
        value = "" if self.value is None else f"{self.value:.3g} {self.unit}".rstrip()
        parts = [value, f"(target: {self.target})" if self.target else "", self.note]
        return f"{self.name}: {'  '.join(part for part in parts if part)}"
