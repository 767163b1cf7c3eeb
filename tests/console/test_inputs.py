import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker_console.inputs import parse_seconds, parse_share, parse_source, parse_workers
from stoker_fleet.operation import Change, Reload, Scale

CHANGES = {
    parse_share: lambda share: Reload("m", "s", canary_share=share),
    parse_seconds: lambda seconds: Reload("m", "s", canary_s=seconds, drain_s=seconds),
    parse_source: lambda source: Reload("m", source),
    parse_workers: lambda workers: Scale("m", workers),
}
TYPED = st.one_of(
    st.text(st.characters()),
    st.floats().map(str),
    st.floats(-1, 101).map("{}%".format),
    st.integers(-1, 100_000).map(str),
    st.sampled_from(["", "%", "nan%", "\udcff", "a\0b", "~nobody-here/x", "x" * 5000]),
)


@pytest.mark.parametrize("parse", CHANGES)
@settings(derandomize=True, deadline=None)
@given(typed=TYPED)
def test_whatever_is_accepted_is_accepted_on_the_wire_too(parse, typed):
    try:
        change = CHANGES[parse](parse(typed))
    except ValueError as error:
        assert type(error) is ValueError and str(error)
    else:
        assert msgspec.json.decode(msgspec.json.encode(change), type=Change) == change


def test_a_share_is_a_percentage_or_a_fraction():
    assert parse_share("10%") == parse_share("0.1") == 0.1
    for typed in ("10", "0", "100%", "nan"):
        with pytest.raises(ValueError, match="such as 10%"):
            parse_share(typed)


def test_only_a_path_that_exists_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "v2").mkdir()
    (tmp_path / "latest").symlink_to("v2")
    assert [parse_source(each) for each in ("./v2/", "latest", "acme/v2")] == [
        str(tmp_path.resolve() / "v2"),
        str(tmp_path.resolve() / "latest"),
        "acme/v2",
    ]
