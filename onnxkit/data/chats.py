"""Turns a conversation into text with the tokenizer's chat template, as transformers does."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from onnxkit.errors import OptionError, require_extra
from onnxkit.io.companions import Companions

if TYPE_CHECKING:
    from jinja2 import Template

Message: TypeAlias = Mapping[str, Any]

_TRAINING_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_NOW = datetime(2025, 1, 1)
"""For templates that state today's date, so that runs repeat."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE = "probe0text"
_OPENINGS = (("user",), ("system", "user"), ("user", "assistant"))
"""A template may refuse a chat that begins otherwise than it expects."""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    """What else the template gets, such as `tools` and `documents`."""

    @property
    def plain_text(self) -> str:
        """The messages one after another, for a tokenizer without a template."""
        return "\n".join(_text_of(message.get("content") or "") for message in self.messages)


class ChatTemplates:
    def __init__(self, companions: Companions) -> None:
        self._companions = companions
        self._understands = cache(self._shows_text)

    def rendered(self, chat: Chat) -> str | None:
        """The chat as the model was trained to see it, or None if the tokenizer has no template."""
        if not self._sources:
            return None
        name = "tool_use" if chat.variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise OptionError(f"none of the tokenizer's chat templates is the default: {', '.join(self._sources)}")
        require_extra("text", "a chat template", "jinja2")
        source = self._sources[name]
        messages = [self._fitted(message, source) for message in chat.messages]
        return self._render(source, Chat(messages, chat.variables))

    def _fitted(self, message: Message, source: str) -> Message:
        """The message, with its content as text or as a list of parts, whichever the template understands."""
        fitted = {key: value for key, value in message.items() if value is not None}
        if (reasoning := next((fitted[key] for key in _REASONING_KEYS if key in fitted), None)) is not None:
            fitted = {"thinking": reasoning, **fitted, "reasoning_content": reasoning}
        content = fitted.get("content")
        if isinstance(content, list) and self._needs_text(source):
            fitted["content"] = _text_of(content)
        elif isinstance(content, str) and self._needs_parts(source):
            fitted["content"] = _as_parts(content)
        return fitted

    def _needs_text(self, source: str) -> bool:
        return not self._understands(source, as_parts=True) and self._understands(source, as_parts=False)

    def _needs_parts(self, source: str) -> bool:
        return not self._understands(source, as_parts=False) and self._understands(source, as_parts=True)

    def _shows_text(self, source: str, as_parts: bool) -> bool:
        """Whether the template renders content of this form.

        A template for plain text fails on a list of parts, or prints it as Python or JSON.
        """
        content = _as_parts(_PROBE) if as_parts else _PROBE
        for roles in _OPENINGS:
            try:
                text = self._render(source, Chat([{"role": role, "content": content} for role in roles]))
            except OptionError:
                continue
            return _PROBE in text and re.search(rf"""text['"]: ['"]{_PROBE}""", text) is None
        return False

    def _render(self, source: str, chat: Chat) -> str:
        from jinja2 import TemplateError

        variables = {
            **self._special_tokens,
            "tools": None,
            "documents": None,
            "add_generation_prompt": chat.messages[-1]["role"] != "assistant",
            **chat.variables,
            "messages": chat.messages,
        }
        try:
            return _compiled(source).render(variables)
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            raise OptionError(f"the tokenizer's chat template fails on a chat: {error}") from error

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._companions.table("tokenizer_config.json")

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The templates by name. Files of their own come first, then the tokenizer's settings, then a processor's."""
        companions = self._companions
        files = {"default": "chat_template.jinja"}
        for folder in companions.folders:
            named = sorted(folder.glob("additional_chat_templates/*.jinja"))
            files |= {path.stem: path.relative_to(folder).as_posix() for path in named}
        if found := {name: text for name, file in files.items() if (text := companions.text(file))}:
            return found
        stored = self._config.get("chat_template") or companions.table("chat_template.json").get("chat_template")
        if isinstance(stored, list):
            stored = {str(item.get("name")): item.get("template") for item in stored if isinstance(item, dict)}
        by_name = stored if isinstance(stored, dict) else {"default": stored}
        return {name: source for name, source in by_name.items() if isinstance(source, str)}

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        settings = self._config
        older = self._companions.table("special_tokens_map.json")
        settings = older | settings if "added_tokens_decoder" in settings else settings | older
        for key in ("extra_special_tokens", "model_specific_special_tokens"):
            if isinstance(settings.get(key), dict):
                settings |= settings[key]
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


@cache
def _compiled(source: str) -> Template:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=refuse, strftime_now=_NOW.strftime)
    # The tag only marks text for training. A block that does nothing trims the same white space, and has a scope too.
    return sandbox.from_string(_TRAINING_TAG.sub(r"\1\2with\3", source))


def _to_json(value: object, ensure_ascii: bool = False, indent: int | str | None = None, **layout: Any) -> str:
    """A `tojson` filter that neither escapes HTML nor sorts keys, as Jinja's own does, unlike the training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _text_of(content: object) -> str:
    """The text of a message. Parts without text, such as images, are left out."""
    if not isinstance(content, list):
        return str(content)
    texts = (part.get("text") if isinstance(part, dict) else part for part in content)
    return "\n".join(text for text in texts if isinstance(text, str))
