"""Tiny preference rows and recipes."""

from support.recipes import write_recipe


def pairs(count, start=0):
    """The chosen answer says yes. Either may be the longer."""
    return [
        {"prompt": f"is {n} fine?", "chosen": "yes" + "!" * (n % 3), "rejected": "no" + "." * (n % 5)}
        for n in range(start, start + count)
    ]


def labelled(count, start=0):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if n % 3 else "rejected"], "label": bool(n % 3)}
        for n, pair in enumerate(pairs(count, start))
    ]


def preference_recipe(folder, name="run", method="dpo", **keys):
    rows = keys.pop("rows", None) or (pairs(10) if method == "dpo" else labelled(10))
    return write_recipe(folder, name, rows, method=method, **keys)
