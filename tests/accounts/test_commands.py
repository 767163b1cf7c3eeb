"""What `stoker up`, `stoker keys` and `stoker usage` refuse before they need a fleet."""

import pytest
from typer.testing import CliRunner

from stoker_console.cli import build_app


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("up --input-price 1", "give both"),
        ("up --input-price 1 --output-price 1 --cached-price 2", "above --input-price"),
        ("up --gpu-hour-price nan", "from 0 to"),
        ("keys create operator", "reserved"),
        ("keys create acme --rpm 0", "--rpm"),
        ("usage --by week", "list any of"),
        ("usage --by day,hour", "not both"),
        ("usage --json --csv", "one of them"),
        ("usage --since 1h --until 2h", "is after"),
    ],
)
def test_bad_usage_is_named(tmp_path, command, message):
    words = command.split()
    result = CliRunner().invoke(build_app(words[0]), words, env={"XDG_STATE_HOME": str(tmp_path)})
    assert result.exit_code == 2 and message in result.output
