"""Rows that were given from Python have no file of the user's, so their run keeps them."""

from pathlib import Path

from sealrun.storage import Json

GIVEN_ROWS = "given_rows"
"""The folder in the run."""


def given_files(plan: Json) -> dict[str, str]:
    """The hash of each such file of a stored plan, by its path in the run."""
    if "recipe" not in plan:
        return {}
    folder, pins = Path(plan["recipe"]["output_dir"], GIVEN_ROWS), filter(None, [*plan["stages"], plan["evaluation"]])
    files = {Path(file): sha256 for pin in pins for file, sha256 in pin["files"].items()}
    return {f"{GIVEN_ROWS}/{file.name}": sha256 for file, sha256 in files.items() if file.parent == folder}
