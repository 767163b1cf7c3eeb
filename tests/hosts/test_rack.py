"""Four hosts in network namespaces, set up as docs/deploy.md says, and then broken under traffic."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.namespaces import sandboxed
from support.oracle import oracle_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def test_it_serves_through_every_fault_and_an_upgrade_and_shows_no_secret(tmp_path, tiny_model):
    oracle, prompts = oracle_for(tiny_model), [[(7 * index + first) % 256 for index in range(70)] for first in range(3)]
    answers = [(prompt, oracle.text(oracle.greedy(tuple(prompt), 24, stop_at_end=False))) for prompt in prompts]
    command = [sys.executable, "-m", "hosts.rack_story", tmp_path, tiny_model, json.dumps(answers)]
    subprocess.run(sandboxed(command), cwd=Path(__file__).parents[1], check=True)
