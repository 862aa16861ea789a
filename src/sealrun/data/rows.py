"""A conversation, in the one form that every chat row shape is read into."""

from dataclasses import dataclass, field

from sealrun.storage import Json


@dataclass(frozen=True)
class Row:
    """Each message has `role` (system, user, assistant or tool) and `content`, always a string.

    An assistant's `tool_calls` are `{"type": "function", "function": {"name", "arguments"}}`, with
    the arguments as an object. Other fields (`reasoning_content`, `name`, ids) stay as written.
    """

    messages: list[Json]
    trained: tuple[int, ...] = ()
    """Which messages are targets. Empty for a row that is only a prompt."""
    tools: list[Json] | None = None
    """In OpenAI's format: the row's own, or else the recipe's."""
    columns: Json = field(default_factory=dict)
    """The other columns, such as `solution`, for rewards and scorers."""
    as_text: bool = False
    """The prompt was written as a string, so a user's reward function gets strings, as in TRL."""
    place: str = ""
    """Where the row came from, for messages: "train.jsonl, line 12"."""
    template_kwargs: Json = field(default_factory=dict)
    """The row's own settings for the chat template, which win over the recipe's."""
    json_results: tuple[int, ...] = ()
    """Which messages are results that were written as an object or a list. Their `content` is its JSON."""
    good: bool | None = None
    """The verdict on its targets, in a row that has one. Those of a pair are its chosen answer."""
    rejected: "Row | None" = None
    """The other answer of a pair, behind the same prompt."""

    @property
    def answers(self) -> "list[Row]":
        return [self, self.rejected] if self.rejected else [self]

    @property
    def prompt(self) -> list[Json]:
        """What a model is shown when it is scored: all that precedes the last target."""
        return self.messages[: self.trained[-1]] if self.trained else self.messages

    @property
    def target(self) -> Json | None:
        return self.messages[self.trained[-1]] if self.trained else None
