"""Which parameters have which peak learning rate."""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from sealrun.errors import InputError
from sealrun.plans.recipe import TrainingSettings

DEFAULT = "default"


@dataclass(frozen=True)
class Group:
    name: str
    peak_rate: float
    members: list[str]


def parameter_groups(names: Collection[str], training: TrainingSettings) -> list[Group]:
    """A parameter goes to the group that matches it. A group with no patterns takes the module of its own name."""
    groups, owners = [], dict[str, str]()
    for name, settings in sorted(training.parameter_groups.items()):
        patterns = settings.match or [f"{name}.*", f"*.{name}.*"]
        members = [member for member in names if any(fnmatchcase(member, pattern) for pattern in patterns)]
        if not members:
            raise InputError(
                f"training.parameter_groups.{name} matches no trained parameter. Their names are like "
                f'"{max(names)}": set its match to patterns such as "*.mlp.*".'
            )
        for member in members:
            if owners.setdefault(member, name) != name:
                raise InputError(
                    f"training.parameter_groups: {owners[member]} and {name} both match {member}. Narrow one's match."
                )
        groups.append(Group(name, settings.learning_rate, members))
    rest = [member for member in names if member not in owners]
    return [Group(DEFAULT, training.learning_rate, rest), *groups] if rest else groups
