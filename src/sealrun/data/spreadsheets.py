"""Keeps users' text as text, in the tables that we write."""

import re

FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def guarded(text: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return "'" + text if FORMULA.match(text) else text
