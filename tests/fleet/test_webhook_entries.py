"""`[[webhooks]]` and `[history]` in the fleet file. Nothing here sends a page."""

import json

import pytest

from stoker_fleet.config import WebhookEntry
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet, read_webhook, save_fleet
from support.fleet import stoker

BASE = 'version = 1\n[[models]]\nsource = "m"\n[[nodes]]\nid = "a"\nurl = "http://127.0.0.1:1"\n'
URL = "http://ana:s3cr3t@127.0.0.1:9/services/s3cr3t?key=s3cr3t"
KEY = "s3cr3t" + "0" * 26
PAGING = f"""
[[webhooks]]
url = "{URL}"
[[webhooks]]
Format = " Slack "
url-file = "secrets/slack"
[[webhooks]]
format = "PagerDuty"
url = "http://127.0.0.1:9"
key_file = "duty"
min_severity = "CRITICAL"
[history]
keep_hours = 72
max_size = "2 GiB"
"""


@pytest.fixture
def file_with(tmp_path):
    def write(text):
        (tmp_path / "fleet.toml").write_text(BASE + text)
        return tmp_path / "fleet.toml"

    return write


def test_they_are_completed_and_survive_a_round_trip(file_with, tmp_path):
    fleet = load_fleet(file_with(PAGING))
    assert fleet.webhooks == (
        WebhookEntry("plain", URL),
        WebhookEntry("slack", url_file=str(tmp_path / "secrets" / "slack")),
        WebhookEntry("pagerduty", "http://127.0.0.1:9", key_file=str(tmp_path / "duty"), min_severity="critical"),
    )
    assert (fleet.history.keep_hours, fleet.history.max_size) == (72, 2 * 2**30)
    save_fleet(fleet, tmp_path / "again.toml", "a copy")
    assert load_fleet(tmp_path / "again.toml") == fleet


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[webhooks]]", r"webhook 1 \(plain\): it needs url"),
        (f'[[webhooks]]\nurl = "{URL}"\nurl_file = "u"', "not both"),
        ('[[webhooks]]\nformat = "pagerduty"\nurl = "http://127.0.0.1:9"', "it needs key_file"),
        ('[[webhooks]]\nformat = "slack"\nurl_file = "u"\nkey_file = "k"', "Slack takes no key_file"),
        ('[[webhooks]]\nformat = "teams"', "use plain, slack or pagerduty"),
        ('[[webhooks]]\nmin_severity = "info"', "use warning or critical"),
        ('[[webhooks]]\nurl = "127.0.0.1/s3cr3t"', "url: it is not one URL"),
        ('[[webhooks]]\nurl = "http://127.0.0.1:s3cr3t/"', "url: it is not one URL"),
        (f'[[webhooks]]\nurl = "{URL}\\u0007"', "url holds a control character"),
        (f'[[webhooks]]\nurl_file = "{URL}"', "a URL itself goes in url"),
        (f'[[webhooks]]\nurl = "{URL}"\nkey_file = "{KEY}"', "not the key itself"),
        (f'[[webhooks]]\nrouting_key = "{KEY}"', "in a file of its own"),
        (f"[[webhooks]]\nurl = \u201c{URL}\u201d", r"line 8.*'url = \\u201c\*\*\*\*://"),
        (f'[[webhooks]]\nuri = "{URL}"', "did you mean 'url'"),
        (f'[webhooks]\nurl = "{URL}"', r"each headed \[\[webhooks\]\]"),
        (f'[[webhooks]]\nurl = "{URL}"\n' * 9, "up to 8 tables"),
        ("[history]\nkeep_hours = 0", "from 1 to 2160"),
        ("[history]\nkeep_hours = nan", "from 1 to 2160"),
        ('[history]\nmax_size = "1MiB"', "at least 4MiB"),
        ("[history]\nkeep_hour = 3", "did you mean 'keep_hours'"),
        ("keep_hours = 3", r"it belongs under \[history\]"),
    ],
)
def test_an_error_names_its_cause_and_no_secret(file_with, text, cause):
    with pytest.raises(FleetFileError, match=cause) as raised:
        load_fleet(file_with(text))
    assert "s3cr3t" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_secret_files_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "url").write_bytes(f"# ops channel\r\n {URL} \r\n\r\n".encode(encoding))
    (tmp_path / "key").write_bytes(KEY.encode(encoding))
    assert read_webhook(WebhookEntry(url_file=str(tmp_path / "url"), key_file=str(tmp_path / "key"))) == (URL, KEY)


@pytest.mark.parametrize("held", ["", f"{URL}\n{URL}", f'"{URL}"', f"KEY={KEY}", f"{KEY} {KEY}"])
@pytest.mark.parametrize("field", ["url_file", "key_file"])
def test_a_wrong_secret_file_is_named_and_not_quoted(tmp_path, field, held):
    (tmp_path / "file").write_text(held)
    with pytest.raises(FleetFileError, match=str(tmp_path / "file")) as raised:
        read_webhook(WebhookEntry(url=URL, **{field: str(tmp_path / "file")}))
    assert "s3cr3t" not in str(raised.value).replace(str(tmp_path), "")


def test_check_shows_where_pages_go_and_no_secret(file_with, tmp_path):
    (tmp_path / "duty").write_text(KEY)
    shown, as_json = stoker("check", file_with(PAGING)), stoker("check", "--json", file_with(PAGING))
    assert "webhook 1 (plain): every incident to http://127.0.0.1:9/***" in shown.stdout
    assert "could not page webhook 2 (slack): cannot read" in shown.stderr and shown.returncode == 0
    assert json.loads(as_json.stdout)["webhooks"][0] == {"url": "http://127.0.0.1:9/***"}
    assert "s3cr3t" not in shown.stdout + shown.stderr + as_json.stdout + as_json.stderr
