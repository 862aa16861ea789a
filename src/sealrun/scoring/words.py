"""The errors in a transcript."""


def word_errors(wanted: list[str], heard: list[str]) -> int:
    """The fewest substitutions, deletions and insertions that turn one list into the other."""
    costs = list(range(len(heard) + 1))
    for done, word in enumerate(wanted, 1):
        above, costs = costs, [done]
        for place, other in enumerate(heard):
            costs.append(min(above[place] + (word != other), above[place + 1] + 1, costs[place] + 1))
    return costs[-1]
