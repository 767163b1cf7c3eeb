"""The manual against the product: commands, fleet files, links and paths, and what it must not leave out."""

import ast
import json
import re
import tomllib
from fnmatch import fnmatch
from functools import cache

import msgspec
import pytest
import tomli_w
import typer

from stoker_console.cli import build_app
from stoker_console.contexts import contexts_file, load_contexts
from stoker_fleet.config import FleetConfig
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.incident import IncidentKind
from support.manual import ROOT, pages, readings

SOURCE_FOLDERS = ("console", "node_agent", "engine", "kernels", "tests", "benchmarks", "assets", ".ci")
SOURCE_PATH = re.compile(rf"[\w/*]+\.(py|c|cfg|ya?ml|service)|({'|'.join(SOURCE_FOLDERS)}|stoker_[a-z]+)/[\w/*.-]*")


@cache
def command_line():
    """The real parser, whose commands do nothing."""
    top = typer.main.get_command(build_app())
    for _, command in commands(top):
        command.callback = lambda **_: None
    return top


def commands(command, words=()):
    yield words, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*words, name))


def complaint_about(arguments):
    try:
        command_line().main(arguments, prog_name="stoker", standalone_mode=False)
    except Exception as error:
        return error.format_message()
    return None


def flags():
    """Each with all its spellings."""
    options = (each for _, command in commands(command_line()) for each in command.params if not each.hidden)
    return {tuple(option.opts) for option in options if option.opts[0].startswith("-")}


@cache
def source_paths():
    paths = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*")))
    return [path for path in paths if "__pycache__" not in path.parts]


def test_the_parser_here_refuses_what_stoker_would():
    assert complaint_about(["cache", "trim", "node-0", "--keep", "50%"]) is None
    for wrong in ("cash", "up --models x", "up --kv-disk 1G", "role worker-0 leader", "scale", "store members x"):
        assert complaint_about(wrong.split()), wrong
    assert readings("queue [pause|throttle N] [--show a|b]") == [
        ["queue", *action, "--show", shown] for action in (["pause"], ["throttle", "1"]) for shown in "ab"
    ]


def test_every_command_in_a_block_parses_as_written():
    typed = [(page, arguments) for page in pages().values() for arguments in page.typed_commands()]
    assert len(typed) > 60
    assert not [(page, arguments, wrong) for page, arguments in typed if (wrong := complaint_about(arguments))]


def test_every_command_in_the_text_parses_but_for_what_it_leaves_out():
    mentions = [(page, arguments) for page in pages().values() for arguments in page.mentioned_commands()]
    assert len(mentions) > 200
    complaints = [(page, arguments, complaint_about(arguments)) for page, arguments in mentions]
    assert not [each for each in complaints if each[2] and not re.search("^Missing |requires an argument", each[2])]


def test_the_tables_of_flags_have_only_real_ones():
    tables = [table for page in pages().values() for table in page.tables() if re.match("Flag|Option", table[0][0])]
    listed = {flag for table in tables for row in table for flag in re.findall(r"`(--[\w-]+)", row[0])}
    assert len(listed) > 60
    assert listed <= {spelling for flag in flags() for spelling in flag}


def test_no_command_flag_or_kind_of_incident_is_left_out():
    text = "".join(page.text for page in pages().values())
    written = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))
    assert not [flag for flag in flags() if written.isdisjoint(flag)]
    listed = [tuple(arguments) for arguments in pages()["commands.md"].mentioned_commands()]
    every = [words for words, _ in commands(command_line())]
    assert not [words for words in every if not any(each[: len(words)] == words for each in listed)]
    assert set(pages()["runbook.md"].anchors()) == {"runbook", *IncidentKind}


def keys_of(kind):
    """Of a fleet file, at any depth."""
    if isinstance(kind, msgspec.inspect.StructType):
        return {key for field in kind.fields for key in (field.encode_name, *keys_of(field.type))}
    inner = getattr(kind, "types", None) or ([kind.item_type] if hasattr(kind, "item_type") else [])
    return {key for each in inner for key in keys_of(each)}


def test_the_fleet_files_keys_are_those_in_its_tables():
    tables = [table for name in ("fleet-file.md", "paging.md") for table in pages()[name].tables()]
    cells = [row[0] for table in tables if table[0][0] == "Key" for row in table]
    listed = {key for cell in cells for span in re.findall("`(.*?)`", cell) for key in re.findall(r"\w+", span)}
    assert listed == keys_of(msgspec.inspect.type_info(FleetConfig))


def as_whole_file(part):
    """An example may leave out the version, the models, the nodes, or the node that its workers are on."""
    nodes = part.get("nodes", {})
    if isinstance(nodes, dict):
        nodes = [{"id": f"gpu-{n}", "url": f"http://10.0.0.{n}:7100"} for n in (1, 2)]
        nodes[0] |= part.get("nodes", {})
    return {"version": 1, "models": [{"source": "some/model"}], **part, "nodes": nodes}


@pytest.mark.parametrize("page", [page for page in pages().values() if page.fences("toml")], ids=repr)
def test_every_toml_example_loads(page, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    contexts_file().parent.mkdir()
    for example in page.fences("toml"):
        if "fleets" in (part := tomllib.loads(example)):
            contexts_file().write_text(example)
            assert list(load_contexts().fleets) == list(part["fleets"])
        else:
            (file := tmp_path / "fleet.toml").write_text(tomli_w.dumps(whole := as_whole_file(part)))
            assert len(load_fleet(file).models) == len(whole["models"])


def test_every_python_and_json_example_is_well_formed():
    for page in pages().values():
        assert all(ast.parse(example, str(page.path)).body for example in page.fences("python"))
        assert all(map(json.loads, page.fences("json"))), page


def is_broken(link, folder, own_name=""):
    path, _, anchor = link.partition("#")
    file = folder / (path or own_name)
    return not file.exists() or bool(anchor and anchor not in pages()[file.name].anchors())


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    links = [(page, link) for page in pages().values() for link in page.links()]
    assert not [(page, link) for page, link in links if is_broken(link, page.path.parent, page.path.name)]
    from_readme = {link.removeprefix("docs/") for link in pages()["README.md"].links()}
    assert set(pages()) - from_readme == {"README.md"}
    pictures = {link.rpartition("/")[2] for _, link in links if link.endswith(".png")}
    assert pictures == {picture.name for picture in (ROOT / "assets").glob("*.png")}


def test_every_page_that_the_product_names_exists():
    files = [path for path in source_paths() if path.suffix in (".py", ".toml", ".yaml", ".yml", ".cfg", ".service")]
    files = [file for file in files if file.relative_to(ROOT).parts[0] not in ("tests", "benchmarks")]
    named = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8"))}
    assert "docs/security.md" in named
    assert not [link for link in named if is_broken(link, ROOT)]


def test_every_source_path_and_make_target_exists():
    paths = [str(path) for path in source_paths()]
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    missing = []
    for page in pages().values():
        lines = [line.partition("#")[0] for text in page.code_spans() + page.fences("sh") for line in text.splitlines()]
        for word in filter(SOURCE_PATH.fullmatch, {word for line in lines for word in line.split()}):
            pattern = "*/" + word.rstrip("/").replace("NAME", "*")
            if not any(fnmatch(path, pattern) for path in paths):
                missing.append((page, word))
        made = {word for line in lines for words in re.findall("^make ([a-z -]+)", line) for word in words.split()}
        missing += [(page, f"make {target}") for target in made - targets]
    assert not missing
