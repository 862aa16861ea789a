"""Tiny manifests."""

import json

from sealrun.operations.manifests import make_manifest
from support.recipes import write_rows


def write_shards(folder, rows, shards=3):
    size = -(-len(rows) // shards)
    return [write_rows(folder / f"shards/{n}.jsonl", rows[n * size : (n + 1) * size]) for n in range(shards)]


def changed(recipe, name, **keys):
    """A copy of a recipe that trains into NAME."""
    path = recipe.with_name(f"{name}.json")
    path.write_text(json.dumps(json.loads(recipe.read_text()) | {"output_dir": name} | keys))
    return path


def seal(recipe, files="shards/*", name="rows", **options):
    """Makes the manifest NAME beside the recipe, and returns a copy of the recipe that trains on it."""
    sealed = changed(recipe, f"on-{name}", dataset=name)
    make_manifest([str(recipe.parent / files)], sealed, recipe.parent / name, **{"workers": 1} | options)
    return sealed
