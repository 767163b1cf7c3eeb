"""Strict stand-ins for the servers of vLLM 0.36 and SGLang 1.0, written from what those engines' source accepts.

    with Vllm(role="prefill", connector="nixl") as server:  # serves from a thread, at `server.url`
        server.faults.cut_after = 3
        assert server.departures == []

As a command, see `command`. `GET /stand_in` then gives its departures and requests, and `POST /stand_in` sets faults.
They are stricter than the engines, which ignore unknown fields and wait minutes for a missing leg.
"""

import sys
from pathlib import Path

from support.stand_ins.model import answer_words, prompt_tokens
from support.stand_ins.server import Faults, StandIn
from support.stand_ins.sglang import Sglang
from support.stand_ins.vllm import Vllm

__all__ = ["Faults", "Sglang", "StandIn", "Vllm", "answer_words", "command", "prompt_tokens"]


def command(engine, *flags):
    """A command line that works from any directory, such as `command("vllm", "--port", "{port}")`."""
    return [sys.executable, str(Path(__file__).with_name("launch.py")), engine, *map(str, flags)]
