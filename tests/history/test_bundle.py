"""Bundles and Markdown timelines: what they hold, what they must not, and files that are no bundles."""

import asyncio
import json
import random
import zipfile
import zlib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from stoker_console.ui.time_travel import TimeTravel
from stoker_core.auth import readonly_token
from stoker_core.errors import StokerError
from stoker_fleet.history.bundle import BundleError, open_bundle
from stoker_fleet.history.export import export
from stoker_fleet.history.report import escaped
from stoker_fleet.state import State
from support.fleet import stoker
from support.recordings import API_KEY, THREE, TOKEN, Studio, sample, stall

FORMAT_1 = Path(__file__).with_name("format_1.stoker")  # of 03:07:00 to 03:07:06; never write it again
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewritten(path, changes):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members(FORMAT_1) | changes).items():
            if content is not None:
                archive.writestr(name, content)
    return path


async def test_a_bundle_replays_as_the_fleet_did(night, tmp_path):
    live = TimeTravel(night.source())
    done = await export(live.source.past, tmp_path / "night.stoker", THREE + 700, THREE + 1030)
    assert sorted(tmp_path.iterdir()) == [done.timeline, done.bundle]
    with open_bundle(done.bundle) as replay:
        offline = TimeTravel(replay)
        assert (offline.state.bundle, offline.state.at) == ("night.stoker", THREE + 1030)
        for when in ("03:11:50", "03:12:40", "03:15:00", "03:16", "03:17:04"):
            await live.go_to(when)
            await offline.go_to(when)
            then, again = live.source.view(), offline.source.view()
            assert (again.at, again.traffic, offline.state.in_gap) == (then.at, then.traffic, live.state.in_gap)
            assert [(w.report, w.rates.cache) for w in again.workers] == [
                (w.report, w.rates.cache) for w in then.workers
            ]
        with pytest.raises(StokerError, match="no live fleet"):
            offline.leave()


async def test_an_export_goes_on_past_the_leads_last_frame_and_keeps_words_that_a_webhook_has(tmp_path):
    studio = Studio(tmp_path, webhooks=[{"url": "https://alerts.example/incidents"}])
    studio.incidents = [stall(THREE + 4)]
    studio.record(THREE, THREE + 20)
    studio.record(THREE + 22, THREE + 50, by=["node-1"])
    studio.close()
    done = await export(studio.source().past, tmp_path / "night.stoker", THREE, THREE + 50)
    with open_bundle(done.bundle) as replay:
        assert (replay.scene.last_at, done.incidents) == (THREE + 50, ["i-7"])


async def test_the_markdown_has_the_story_and_exact_counts(night, tmp_path):
    done = await export(night.source().past, tmp_path / "night.md", THREE + 410, THREE + 1022)
    page = done.timeline.read_text()
    during = [sample(second) for second in range(THREE + 420, THREE + 540)]
    failed, rejected = sum(each.failed for each in during), sum(each.rejected for each in during)
    assert done.bundle.name == "night.stoker" and done.incidents == ["i-7"]
    for line in (
        f"| During i-7 | {360 + failed + rejected} | 360 | {failed} | {rejected} | 0 |",
        "- **Opened:** 2026-01-01 03:07:00 as critical; closed 03:09:00, after 2 min",
        "- **Note:** 03:07:05 ana\\@ops: looking",
        "| 03:08:20 | action | ana\\@ops | decode-0 | restart asked for |",
        "| 03:15:00 | **gap** |  |  | nothing was recorded for 2 min, until 03:17:00 |",
        "| 03:17:00 | config | fleet file | node-0 | targets.ttft_ms changed from 800 to 1000 |",
        "Nothing was recorded for 2 min of this period",
    ):
        assert line in page


async def test_no_planted_secret_is_exported(tmp_path):
    hook = "https://example.com/hooks/a-webhooks-own-secret"
    (tmp_path / "routing-key").write_text("0123456789abcdef0123456789abcdef", "utf-16")
    (tmp_path / "password").write_text("#the-stores-password", "utf-8-sig")
    store = {"store": "postgresql://stoker@db.example/stoker", "store_password_file": "password"}
    studio = Studio(tmp_path, webhooks=[{"url": hook}, {"format": "pagerduty", "key_file": "routing-key"}], **store)
    hidden = [TOKEN, readonly_token(TOKEN), API_KEY, "0123456789abcdef" * 2, "hf_" + "x" * 30]
    hidden.append("#the-stores-password")
    urls = (
        f"{hook} https://me:pass-word@example.com/m?X-Amz-Signature=signed https://hooks.slack.com/services/T0/slacked"
    )
    studio.warning = planted = f"before {' '.join(hidden)} {urls} Bearer borne-by-a-header after"
    studio.journal(THREE, "node-1", planted, planted, planted)
    studio.incidents = [stall(THREE, summary=planted, evidence=[planted])]
    studio.record(THREE, THREE + 4)
    done = await export(studio.source().past, tmp_path / "out.stoker", THREE, THREE + 4)

    parts = [
        zlib.decompress(data) if name.startswith("frames/") else data for name, data in members(done.bundle).items()
    ]
    everything = b"".join([*parts, done.timeline.read_bytes()]).decode().replace("\\", "")
    assert "before [hidden]" in everything and "[hidden] after" in everything
    for secret in (*hidden, "a-webhooks-own-secret", "pass-word", "signed", "slacked", "borne-by"):
        assert secret not in everything


def test_any_text_renders_as_itself_in_a_table():
    draw = random.Random(0)
    parts = [*"\\`*_[]()<>|~&#!:- \n\ta1", "<b>", "&amp;", "https://example.com", "**", "__", "界", "![x](y)"]
    for _ in range(500):
        text = "x" + "".join(draw.choices(parts, k=draw.randrange(12)))
        tokens = MARKDOWN.parse(f"| a | b |\n| --- | --- |\n| {escaped(text)} | end |")
        cell, last = [token.children for token in tokens if token.type == "inline"][2:]
        assert [(token.type, token.content) for token in cell + last] == [
            ("text", " ".join(text.split())),
            ("text", "end"),
        ]
    assert escaped("a\x1b[31m\u202eb") == "a \\[31m b"


async def test_an_export_that_fails_leaves_nothing_and_none_overwrites(night, tmp_path):
    past, kept = night.source().past, tmp_path / "kept.md"
    kept.write_text("mine")
    for file, since, until, words in (
        ("kept.stoker", 0, 10, "kept.md exists already"),
        ("gap.stoker", 910, 1000, "nothing was recorded from"),
        ("early.stoker", -900, -800, "the history is from 2026-01-01 03:00:00"),
        ("no/such/folder.stoker", 0, 10, "cannot write"),
        (".", 0, 10, "is a folder"),
    ):
        with pytest.raises(StokerError, match=words):
            await export(past, tmp_path / file, THREE + since, THREE + until)
    assert (list(tmp_path.iterdir()), kept.read_text()) == ([kept], "mine")
    await export(past, tmp_path / "kept.stoker", THREE, THREE + 10, overwrite=True)
    assert kept.read_text().startswith("# local: ")


def test_a_bundle_of_format_1_still_opens():
    with open_bundle(FORMAT_1) as replay:
        view = replay.view()
    assert [worker.state for worker in view.workers] == [State.READY, State.STALLED]
    assert (view.at, len(view.traffic), view.open_incidents[0].id) == (THREE + 420, 300, "i-7")


def test_files_that_are_no_bundles_are_named_for_what_they_are(tmp_path):
    manifest, frame = (
        json.loads(members(FORMAT_1)["manifest.json"]),
        zlib.decompress(members(FORMAT_1)["frames/0.frame"]),
    )
    (tmp_path / "notes.md").write_text("# notes")
    (tmp_path / "cut").write_bytes(FORMAT_1.read_bytes()[:-40])
    far_future = frame.replace(b'"opened_at":', b'"opened_at":99999')
    for path, words in (
        (tmp_path, "is not a file"),
        (tmp_path / "notes.md", "it is the timeline, and the bundle lies beside it"),
        (tmp_path / "cut", "is cut short"),
        (rewritten(tmp_path / "foreign", {"manifest.json": None}), "is not a Stoker bundle"),
        (rewritten(tmp_path / "newer", {"manifest.json": json.dumps(manifest | {"version": 2})}), "a newer Stoker"),
        (rewritten(tmp_path / "lacking", {"frames/1.frame": None}), "frames/1.frame is missing"),
        (rewritten(tmp_path / "zip-bomb", {"manifest.json": bytes(2**21)}), "unpacks to more than any bundle holds"),
        (rewritten(tmp_path / "bomb", {"frames/0.frame": zlib.compress(bytes(2**26 + 1), 1)}), "over 64 MiB"),
        (rewritten(tmp_path / "deep", {"frames/0.frame": zlib.compress(b'{"x":' + b"[" * 10**5)}), "is damaged"),
        (rewritten(tmp_path / "absurd", {"frames/0.frame": zlib.compress(far_future)}), "out of all range"),
    ):
        with pytest.raises(BundleError, match=words), open_bundle(path):
            pass


def corrupted(data, draw):
    at, count = draw.randrange(len(data)), draw.choice([1, 1, 2, 40])
    return data[:at] + draw.choice([draw.randbytes(count), b"", b"9" * count, bytes(count)]) + data[at + count :]


def test_seeded_damage_gives_a_clear_error_or_a_bundle_that_works(tmp_path):
    path, whole, parts, refused = tmp_path / "damaged.stoker", FORMAT_1.read_bytes(), members(FORMAT_1), 0
    for seed in range(150):
        draw = random.Random(seed)
        if seed % 3:
            path.write_bytes(corrupted(whole, draw) if seed % 3 == 1 else whole[:-900] + corrupted(whole[-900:], draw))
        else:  # with checksums that match
            name = draw.choice(["manifest.json", "timeline.json", "traffic.json", "frames/0.frame", "frames/0.caches"])
            packed = name.startswith("frames/")
            content = corrupted(zlib.decompress(parts[name]) if packed else parts[name], draw)
            rewritten(path, {name: zlib.compress(content) if packed else content})
        try:
            with open_bundle(path) as replay:
                assert replay.view().name
        except BundleError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 75


@pytest.mark.full
async def test_the_commands_read_a_bundle_with_no_fleet_file(tmp_path):
    (tmp_path / "junk").write_text("junk")
    listed, cut, junk, bad_time = await asyncio.gather(
        *(
            asyncio.to_thread(stoker, *arguments, env={"STOKER_FLEET": str(tmp_path / "none.toml")})
            for arguments in (
                ("history", "--bundle", FORMAT_1, "--json"),
                ("export", tmp_path / "cut.stoker", "--bundle", FORMAT_1, "--incident", "i-7", "--json"),
                ("history", "--bundle", tmp_path / "junk"),
                ("history", "--since", "yesterday"),
            )
        )
    )
    assert [(each["time"], each["kind"]) for each in json.loads(listed.stdout)["entries"]] == [
        ("2026-01-01T03:07:00.000Z", "alert")
    ]
    assert json.loads(cut.stdout)["incidents"] == ["i-7"]
    assert (junk.returncode, junk.stderr) == (2, f"stoker: {tmp_path / 'junk'} is not a Stoker bundle\n")
    assert bad_time.returncode == 2 and "'yesterday' is not a time" in bad_time.stderr
