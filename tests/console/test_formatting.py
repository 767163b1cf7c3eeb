import pytest

from stoker_console.formatting import count, duration, percent, plain, size


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("decode-0", "decode-0"),
        ("[bold]模型[/foo]", "[bold]模型[/foo]"),
        ("\x1b[31mred\x1b[0m", "red"),
        ("\x9b2Jcleared", "cleared"),
        ("\x1b]0;title\x07name", "name"),
        ("\x1b]8;;http://link\x1b\\name", "name"),
        ("\x1b]0;never closed", "0;never closed"),
        ("one\r\ntwo\tthree\u2028four\n", "one two three four"),
        ("abc\u202edef\u2066\u200b\x00\x7f\ud800\x1b", "abcdef"),
    ],
)
def test_plain(text, shown):
    assert plain(text) == shown


@pytest.mark.parametrize(
    ("format_figure", "value", "shown"),
    [
        (size, 0, "0 B"),
        (size, 999, "999 B"),
        (size, 1536, "1.5 KiB"),
        (size, 2**20 - 1, "1 MiB"),
        (size, 80 * 2**30, "80 GiB"),
        (duration, -2, "0 s"),
        (duration, 0.0042, "4.2 ms"),
        (duration, 0.48, "480 ms"),
        (duration, 0.9999, "1 s"),
        (duration, 45.2, "45 s"),
        (duration, 720, "12 min"),
        (duration, 12600, "3.5 h"),
        (duration, 172800, "2 d"),
        (count, 0, "0"),
        (count, 0.02, "<0.1"),
        (count, 0.4, "0.4"),
        (count, 61.7, "62"),
        (count, 999.7, "1k"),
        (count, 1234, "1.2k"),
        (count, 35e6, "35M"),
        (percent, 0, "0%"),
        (percent, 0.001, "<1%"),
        (percent, 0.724, "72%"),
        (percent, 1, "100%"),
    ],
)
def test_figures(format_figure, value, shown):
    assert format_figure(value) == shown


def test_unknown_is_never_zero():
    assert {size(None), duration(None), count(None), percent(None)} == {"n/a"}
    assert {duration(float("inf")), count(float("nan")), percent(float("nan"))} == {"n/a"}
