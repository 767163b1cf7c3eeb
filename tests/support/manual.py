"""README.md and docs/, taken apart into what can be checked against the product."""

import itertools
import re
import shlex
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

# For the placeholders of a synopsis that take only certain values. Any other stands for itself.
_SAMPLES = {
    **dict.fromkeys(("N", "K", "ID", "COUNT", "LENGTH", "SECONDS", "P"), "1"),
    "SIZE": "1GiB",
    "SHARE": "50%",
    "TIER": "disk",
    "ROLE": "decode",
    "KIND": "crash",
    "COMMAND": "status",
    "URL": "http://127.0.0.1:8000",
}
_STOKER = re.compile(r"(?:^|[;(]|&&) *(?:\$ )?(?:\.venv/bin/)?stoker(?![\w./-])([^;)>|#\n]*)", re.MULTILINE)


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        self._blocks = MarkdownIt("commonmark").enable("table").parse(self.text)
        self._inline = [child for block in self._blocks for child in block.children or ()]

    def __repr__(self):
        return self.path.name

    def fences(self, *languages):
        return [block.content for block in self._blocks if block.type == "fence" and block.info in languages]

    def code_spans(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    def links(self):
        targets = [token.attrs.get("href") or token.attrs.get("src") for token in self._inline]
        return [target for target in targets if target and not target.startswith("https://")]

    def anchors(self):
        """As GitHub makes them."""
        titles = [title.content for start, title in itertools.pairwise(self._blocks) if start.type == "heading_open"]
        return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    def tables(self):
        """Each is a list of rows of cells, the headings first."""
        tables = []
        for before, block in itertools.pairwise(self._blocks):
            if block.type == "table_open":
                tables.append([])
            elif block.type == "tr_open":
                tables[-1].append([])
            elif before.type in ("th_open", "td_open"):
                tables[-1][-1].append(block.content)
        return tables

    def typed_commands(self):
        """The arguments of each `stoker` in a block of shell."""
        scripts = "\n".join(self.fences("sh", "console")).replace("\\\n", " ")
        return [shlex.split(arguments) for arguments in _STOKER.findall(scripts)]

    def mentioned_commands(self):
        """The arguments of each `stoker` in the running text, once for each way to read it."""
        mentions = (re.fullmatch(r"(?:\.venv/bin/)?stoker (.*)", span) for span in self.code_spans())
        return [reading for mention in mentions if mention for reading in readings(mention[1])]


def readings(synopsis):
    """`queue [pause|throttle N]` gives `queue pause` and `queue throttle 1`. What is optional is put in."""
    choices = []
    for optional, word in re.findall(r"\[([^]]*)\](?!\S)|(\S+)", synopsis):
        if optional and not optional.startswith("-"):
            choices.append(optional.split("|"))
        else:
            choices += [each.split("|") for each in (optional or word).split()]
    lines = (" ".join(parts).replace("...", "") for parts in itertools.product(*choices))
    return [[_SAMPLES.get(word, word) for word in shlex.split(line)] for line in lines]


@cache
def pages():
    return {path.name: Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
