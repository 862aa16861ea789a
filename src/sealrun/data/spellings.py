"""What other trainers and chat APIs call the pieces of a row. A new spelling is one more word in a table."""

import re
from typing import Any

from sealrun.storage import Json


def _kinds(**spellings: str) -> dict[str, str]:
    return {word: kind for kind, words in spellings.items() for word in words.split()}


ROLES = _kinds(
    system="system developer",
    user="user human",
    assistant="assistant gpt model function_call tool_call",
    tool="tool function observation ipython tool_response",
)
PARTS = _kinds(
    text="text input_text output_text refusal",
    thought="thinking reasoning reasoning_text summary_text redacted_thinking",
    call="tool_use tool_call function_call function",
    result="tool_result function_call_output",
    media="image image_url audio input_image input_audio input_file",
)
SWITCHES = _kinds(
    on="weight train training loss loss_mask step_loss_mask loss_scale loss_weight sample_weight example_weight "
    "trainable learn",
    off="masked skip ignore exclude",
)
"""What a field says of its turn or its row when it is true."""
TEXT_KEYS = ("content", "value", "text", "refusal", "thinking", "reasoning", "output")
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs")
RESULT_IDS = ("tool_call_id", "tool_use_id", "call_id")
PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("chosen_response", "rejected_response"))
VERDICTS = ("kto_tag", "label")
TEMPLATE_COLUMNS = ("enable_thinking", "reasoning_effort")
UNFINISHED = {"eot": False, "prefix": True, "status": "incomplete", "finish_reason": "length"}
_ITEMS = re.compile(r'(?s)\[\s*\{(?=.*"type":\s*"(message|reasoning|function_call)")(?=.*"(role|call_id)":)')
_CALLS = re.compile(r'(?s)\[\s*\{(?=.*"arguments":)(?=.*"name":)')
JSON_AS_TEXT = {("completion", "answers"): _CALLS, ("prompt", "input"): _ITEMS, ("completion", "output"): _ITEMS}
"""Columns of xLAM and of OpenAI's Responses, in which text of this form is calls or turns, and not words."""
TURN_CONTROLS = re.compile(r"(?i)(^|[_-])(loss|mask(ed)?|weights?|train(able|ing)?|skip|ignored?|excluded?)($|[_-])")
ROW_CONTROLS = re.compile(
    r"^(mask|weights|chat_template|continue_final_message|previous_response_id)$|^train_on_"
    r"|_to_train$|^mask_(history|prompt)|(loss|completion|assistant|turn|message|token|row)_(mask|weight)s?$"
)
"""Other fields that seem to steer training. A column's name may mean more things than a turn's field."""
BOOKKEEPING = re.compile(
    r"^(extra|unnamed|meta)|(^|_)(id|uid|uuid|idx|index|hash|source|url|path|file|license|date|time|timestamp|created"
    r"|at|split|dataset|dump|category|topic|domain|subject|ability|level|difficulty|language|lang|author|model|tags"
    r"|metadata|count|length|duration|version|status|signature|cache_control|citations|annotations|logprobs)$"
)


def first_key(item: Json, keys: tuple[str, ...]) -> str:
    """The first of `keys` that has a value, or else the very first."""
    for key in keys:
        if item.get(key) is not None:
            return key
    return keys[0]


def as_boolean(value: Any) -> bool | None:
    """Also from a table's cell, which is text."""
    text = str(value).strip().lower()
    return True if re.fullmatch(r"true|1(\.0+)?", text) else False if re.fullmatch(r"false|0(\.0+)?", text) else None
