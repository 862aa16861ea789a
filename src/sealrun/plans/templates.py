"""Which settings a chat template reads. It is told from the template's text, since planning loads no tokenizer."""

import re
from collections.abc import Iterable
from functools import cache

from sealrun.data.rows import Row
from sealrun.errors import InputError, near_miss
from sealrun.plans.pins import Pin
from sealrun.storage import read_json

RESERVED = re.compile(
    r"messages|conversations?|tools|add_generation_prompt|continue_final_message|chat_template|tokenize|padding"
    r"|truncation|max_length|raise_exception|strftime_now|return_\w+|(bos|eos|pad|unk)_token"
)
"""What `apply_chat_template` supplies or takes for itself, and so is no setting."""
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>")


@cache
def settings_read(template: str) -> frozenset[str]:
    from jinja2 import Environment, TemplateError, meta

    try:  # transformers adds the generation block, which for this purpose is like any other
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION.sub(r"\1with\2", template))
        return frozenset(name for name in meta.find_undeclared_variables(tree) if not RESERVED.fullmatch(name))
    except TemplateError:
        return frozenset()


def check_settings(names: Iterable[str], tokenizers: list[Pin]) -> None:
    """Refuses a name that no template reads. Thinking may be set for any model, so that one recipe serves several."""
    if not (unknown := set(names) - {"enable_thinking"}):
        return
    read = {name for pin in tokenizers for template in _templates(pin) for name in settings_read(template)}
    for name in sorted(unknown - read):
        raise InputError(
            f"chat_template_kwargs.{name} is not a setting that the chat template of {tokenizers[0].name} reads, so "
            f"it would change nothing.\nRemove it, or correct it. {near_miss(name, read) if read else ''}".rstrip()
        )


def unwanted_thought(row: Row) -> str | None:
    """The problem of a row for which thinking is off, if it has one."""
    for message in (answer.messages[place] for answer in row.answers for place in answer.trained):
        rest = _EMPTY_THOUGHT.sub("", message["content"])
        if re.search(r"</?think\b", rest) or str(message.get("reasoning_content") or "").strip():
            return (
                "the target holds a <think> block that is not empty or is malformed, and "
                "chat_template_kwargs.enable_thinking is false. Remove the block, or turn thinking on."
            )
    return None


def _templates(tokenizer: Pin) -> list[str]:
    with tokenizer.opened() as folder:
        files = [*folder.glob("*.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
        if files or not (config := folder / "tokenizer_config.json").exists():
            return [file.read_text(encoding="utf-8", errors="replace") for file in files]
        found = read_json(config).get("chat_template") or []
    return [found] if isinstance(found, str) else [named["template"] for named in found]
