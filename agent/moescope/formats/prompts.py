"""Prompts files: text with one prompt a line, JSON Lines, or a JSON list. Errors never quote a prompt."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moescope.errors import MoescopeError
from moescope.formats.recording import blaming, read_text

Prompt = str | list[dict[str, str]]  # plain text, or chat messages with a "role" and a "content"

_KEYS = ("messages", "conversations", "prompt", "text", "body")  # "body" wraps a request in an OpenAI batch file
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
_SPACE = re.compile(r"\s*")


def read_prompts(path: Path) -> list[Prompt]:
    with blaming(path):
        if path.suffix.lower() in (".csv", ".tsv"):
            raise MoescopeError("a table is no prompts file; save the column as text or as JSON Lines")
        text = read_text(path)
        if "\0" in text:
            raise MoescopeError("not UTF-8 text; save it as UTF-8")
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
            prompts = [_prompt(entry, where) for where, entry in _entries(text)]
        else:
            prompts = [line.strip() for line in text.split("\n")]
        prompts = [prompt for prompt in prompts if not isinstance(prompt, str) or prompt.strip()]
        if not prompts:
            raise MoescopeError("it holds no prompts")
        return prompts


def _entries(text: str) -> Iterator[tuple[str, Any]]:
    """Each of the JSON values that follow one another, with a list of prompts taken apart."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = f"line {error.lineno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else f"line {line}"
            raise MoescopeError(f"not valid JSON ({cause}); name a file of plain prompts .txt") from None
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(entry: Any, where: str) -> Prompt:
    while isinstance(entry, dict):
        fields = _lowered(entry)
        entry = next((fields[key] for key in _KEYS if fields.get(key) is not None), None)
    if isinstance(entry, str):
        return _text(entry, where)
    if not _is_chat(entry):
        raise MoescopeError(f'{where} needs a string under "prompt" or "text", or chat messages under "messages"')
    messages = []
    for message in map(_lowered, entry):
        role = str(message.get("role", message.get("from"))).lower()
        messages.append(
            {"role": _ROLES.get(role, role), "content": _text(message.get("content", message.get("value")), where)}
        )
    return messages


def _text(content: Any, where: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    if not isinstance(content, str | None):
        raise MoescopeError(f"{where} has a message that is not text; only text can be recorded")
    # JSON can hold half of a surrogate pair, which tokenizers refuse.
    return (content or "").encode(errors="replace").decode()


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(message, dict) and _lowered(message).keys() & {"role", "from"} for message in value)
    )


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in fields.items()}
