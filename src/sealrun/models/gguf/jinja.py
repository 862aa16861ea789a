"""Respells a chat template, so that llama.cpp's subset of Jinja renders it as transformers did."""

import json
from typing import Any

from sealrun.tokens.templates import render

_TURN = "{'role': role, 'content': text, 'reasoning_content': message['reasoning_content'] or ''}"
_SPELLINGS = {
    "dict(thought, role=role, content=text)": _TURN,
    "dict(message, role=role, content=text)": _TURN,
    "dict(messages[1], content=messages[0]['content'] + '\\n\\n' + messages[1]['content'])": (
        "{'role': 'user', 'content': messages[0]['content'] + '\\n\\n' + messages[1]['content']}"
    ),
    "{{ schema['enum'] | map('tojson') | join('|') }}": (
        "{% for value in schema['enum'] %}{{ '' if loop.first else '|' }}{{ value | tojson }}{% endfor %}"
    ),
}
_SUPPLIED = {"date_string": "01 Jan 2000", "enable_thinking": True}
"""llama-server sets these unasked. Where that would change a prompt, the template no longer sees them."""


def for_llama_cpp(tokenizer: Any, ending: str) -> str:
    """`ending` becomes the GGUF's EOS, so the template is told the one that it knew."""
    template = str(tokenizer.chat_template)
    for ours, theirs in _SPELLINGS.items():
        template = template.replace(ours, theirs)
    if "macro strftime_now(" in template:  # llama.cpp would prefer its own function, and print today's date
        template = template.replace("strftime_now", "sealrun_date")
    question = [{"role": "user", "content": "A"}]
    for name, value in _SUPPLIED.items():
        if render(tokenizer, question, prompt=True, settings={name: value}) != render(tokenizer, question, prompt=True):
            template = template.replace(name, f"sealrun_{name}")
    if ending != tokenizer.eos_token:
        return f"{{%- set eos_token = {json.dumps(tokenizer.eos_token or '', ensure_ascii=False)} -%}}{template}"
    return template
