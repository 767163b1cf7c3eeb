import pytest

from stoker_core.parallel.layout import Layout
from stoker_engine.ranks.culprit import culprit
from stoker_engine.ranks.messages import Pulse

IDLE, WAITS, STUCK = Pulse(5, 50), Pulse(4, 45, waiting=True), Pulse(4, 45)


@pytest.mark.parametrize(
    ("pulses", "silent", "expected"),
    [
        ([IDLE, IDLE, IDLE, WAITS, WAITS, WAITS], [4], "rank 4 is behind: its process is frozen"),
        ([WAITS, WAITS, STUCK, WAITS, WAITS, WAITS], [], "rank 2 is behind: it stands"),
        ([Pulse(4, 49), STUCK, Pulse(4, 49), WAITS, WAITS, WAITS], [], "rank 1 is behind: it stands"),
        ([WAITS, IDLE, WAITS, WAITS, WAITS, WAITS], [], "rank 1 is out of step"),
        ([IDLE, IDLE, WAITS, WAITS, WAITS, WAITS], [], "rank 2 is behind: it waits in a collective"),
        ([IDLE, IDLE, IDLE, WAITS, WAITS, WAITS], [], "stage 1 (ranks 3 to 5) is behind"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(pulses, silent, expected):
    assert culprit(Layout(3, 2), pulses, silent, [5, 5]).startswith(expected)


def test_nobody_is_blamed_once_all_have_finished():
    assert culprit(Layout(2), [IDLE, IDLE], [], [5]) is None
