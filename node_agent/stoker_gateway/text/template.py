"""A model's own chat template, rendered in the Jinja dialect that Hugging Face checkpoints are written for."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stoker_gateway.backend import Chat, RequestError

_MAX_REASON_CHARS = 500  # a template's own message may quote the whole request


class ChatTemplate:
    """Building one never fails: a model without a usable template still serves plain completions."""

    def __init__(
        self, files: Mapping[str, str], tokenizer_config: Mapping[str, Any], special_tokens: Mapping[str, str]
    ) -> None:
        self._default_variables = {"tools": None, "documents": None, **special_tokens}
        self._template: jinja2.Template | None = None
        self._tool_template: jinja2.Template | None = None
        self.tool_source = ""  # of the template that renders chats with tools
        self._problem = "This model has no chat template"
        try:
            source = _find_source(files, tokenizer_config)
            if source:
                self._template = self._tool_template = _environment().from_string(source)
                self.tool_source = source
                if tool_source := _named(tokenizer_config.get("chat_template"), "tool_use"):
                    self._tool_template, self.tool_source = _environment().from_string(tool_source), tool_source
        except (jinja2.TemplateError, SyntaxError, ValueError, RecursionError) as error:
            self._problem = f"This model's chat template is broken ({error})"

    @property
    def usable(self) -> bool:
        return self._template is not None

    def render(self, chat: Chat) -> str:
        template = self._template if chat.template_variables.get("tools") is None else self._tool_template
        if template is None:
            raise RequestError(400, f"{self._problem}, so it cannot take `messages`.", param="messages")
        variables = {
            **self._default_variables,
            **chat.template_variables,
            "messages": chat.messages,
            "add_generation_prompt": True,
        }
        try:
            return template.render(variables)
        except Exception as error:  # a template is a program, and odd messages can make it raise anything
            reason = str(error)[:_MAX_REASON_CHARS]
            raise RequestError(400, f"The chat template rejected `messages`: {reason}", param="messages") from error


def _find_source(files: Mapping[str, str], tokenizer_config: Mapping[str, Any]) -> str | None:
    if "chat_template.jinja" in files:
        return files["chat_template.jinja"]
    entry = tokenizer_config.get("chat_template")
    if entry is None and "chat_template.json" in files:
        match json.loads(files["chat_template.json"]):
            case {"chat_template": entry}:
                pass
            case _:
                raise ValueError("chat_template.json has no `chat_template`")
    if entry is None or isinstance(entry, str):
        return entry
    if (source := _named(entry, "default")) is None:
        raise ValueError("`chat_template` is neither a string nor a list with one named 'default'")
    return source


def _named(templates: object, name: str) -> str | None:
    if isinstance(templates, list):
        templates = {str(each.get("name")): each.get("template") for each in templates if isinstance(each, dict)}
    source = templates.get(name) if isinstance(templates, dict) else None
    return source if isinstance(source, str) else None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Serving only needs its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> Node:
        line_number = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line_number)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
