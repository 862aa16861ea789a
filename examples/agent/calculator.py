"""The agent's one tool."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(expression: str):
    """Works out a sum.

    Args:
        expression: Two numbers and one of + - * /
    """
    found = re.fullmatch(r" *(\d{1,9}) *([-+*/]) *(\d{1,9}) *", expression)
    if not found:
        raise ValueError("give two numbers and one sign")
    return f"{OPERATIONS[found[2]](int(found[1]), int(found[3])):.10g}"
