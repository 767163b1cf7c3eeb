"""Fields that would change the answer and are not honoured. Ignoring one would give a wrong answer silently."""

import msgspec

from stoker_gateway.openai_api.decoding import decode_body
from stoker_gateway.refusals import unsupported

# Each with the values, besides null, that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"], []),
    "audio": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "moderation": (),
    # Extensions of other servers, which their clients send here too.
    "min_p": (0,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "chat_template": (),
    "documents": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
}
_CHAT_ONLY: dict[str, tuple[object, ...]] = {"tools": ([],), "tool_choice": ("none", "auto"), "reasoning_effort": ()}
_MAX_NEUTRAL_BYTES = 256  # longer values are refused without being built
_ABSENT = msgspec.Raw()
_DECODER = msgspec.json.Decoder(
    msgspec.defstruct("UnsupportedFields", [(name, msgspec.Raw, _ABSENT) for name in _NEUTRAL_VALUES | _CHAT_ONLY])
)


def refuse_unsupported_fields(body: bytes, *, is_chat: bool) -> None:
    fields = decode_body(body, _DECODER)
    for name, neutral_values in (_NEUTRAL_VALUES if is_chat else _NEUTRAL_VALUES | _CHAT_ONLY).items():
        raw = getattr(fields, name)
        if raw is not _ABSENT and not _is_neutral(raw, neutral_values):
            allowed = " or ".join(msgspec.json.encode(value).decode() for value in (*neutral_values, None))
            raise unsupported(name, f"leave it out, or send {allowed}")


def _is_neutral(raw: msgspec.Raw, neutral_values: tuple[object, ...]) -> bool:
    if len(raw) > _MAX_NEUTRAL_BYTES:
        return False
    try:
        value = msgspec.json.decode(raw)
    except msgspec.DecodeError:  # a number out of range
        return False
    if isinstance(value, bool):  # or `true` would pass for 1
        return any(value is neutral for neutral in neutral_values)
    return value is None or value in neutral_values
