"""A split in the fleet file, and an operator's change to it across restarts and edits."""

from types import SimpleNamespace

import pytest
import tomli_w

from stoker_agent.split_control import SplitControl
from stoker_agent.store import open_store
from stoker_fleet.fleet_file.files import FleetFileError, parse_fleet
from stoker_fleet.split import Split


def fleet_with(folder, splits, names="abc"):
    models = [{"name": name, "source": "org/model", "aliases": [name * 2]} for name in names]
    for model in models:
        if split := splits.get(model["name"]):
            model["split"] = dict(zip(("to", "percent"), split, strict=True))
    content = {"version": 1, "models": models, "nodes": [{"id": "n", "url": "http://127.0.0.1:7000"}]}
    return parse_fleet(tomli_w.dumps(content), folder / "fleet.toml")


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ({"a": ("d", 5)}, "there is no model 'd'; use one of a, b, c"),
        ({"a": ("bb", 5)}, "there is no model 'bb'"),
        ({"a": ("a", 5)}, "cannot be split to itself"),
        ({"a": ("b", 5), "b": ("c", 0)}, "do not chain"),
        ({"a": ("b", 5), "b": ("a", 5)}, "do not chain"),
        ({"a": ("b", 101)}, "percent"),
        ({"a": ("b", float("nan"))}, "percent"),
    ],
)
def test_a_split_that_cannot_be_is_refused(tmp_path, splits, cause):
    with pytest.raises(FleetFileError, match=cause):
        fleet_with(tmp_path, splits)


@pytest.mark.parametrize(
    ("splits", "names", "held"),
    [
        ({"a": ("b", 10)}, "abc", {"a": "60% to c"}),
        ({"a": ("b", 10), "c": ("b", 5)}, "abc", {"a": "10% to b", "c": "5% to b"}),
        ({"a": ("b", 10)}, "ab", {"a": "10% to b"}),
        ({"a": ("b", 20)}, "abc", {"a": "20% to b"}),
        ({}, "abc", {}),
    ],
)
def test_a_change_holds_until_the_fleet_file_says_something_new_or_rules_it_out(tmp_path, splits, names, held):
    def after_a_start(fleet):
        with open_store(tmp_path) as store:
            node = SimpleNamespace(id="n", store=store)
            SplitControl(SimpleNamespace(node=node, fleet=fleet))
            return {split.model: split.words for split in node.splits}

    with open_store(tmp_path) as store:
        store.splits.save("a", change := Split("a", "c", 60, 1, "10% to b"))
    assert after_a_start(fleet_with(tmp_path, splits, names)) == held
    came_back = after_a_start(fleet_with(tmp_path, {"a": ("b", 10)}))["a"] == change.words
    assert came_back == (held.get("a") == change.words)
