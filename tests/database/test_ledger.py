"""The lead's ledger, on both kinds of store."""

import pytest

from stoker_agent.database.hurried import Hurried
from stoker_agent.database.interface import StoreError
from stoker_agent.lead import ledger as ledger_module
from stoker_agent.lead.ledger import open_ledger
from stoker_agent.lead.plans import Shrinkage
from stoker_fleet.operation import OperationState
from support.backends import BACKENDS, PLAN, begun, new_store


@pytest.fixture(params=BACKENDS)
def place(request, tmp_path):
    return new_store(request.param, tmp_path)


def test_the_next_lead_finds_operations_and_settings_as_they_were_left(place):
    with open_ledger(place) as ledger:
        first, second = begun(ledger), begun(ledger)
        first.end(OperationState.DONE, 5.0)
        ledger.save(first, PLAN)
        ledger.save(second, Shrinkage("chat", {"w2": "n"}))
        ledger.change_settings(epoch=3)
        ledger.change_settings(ceilings={"chat": 2})
    with open_ledger(place) as ledger:
        assert (ledger.next_id(), ledger.settings.epoch, ledger.settings.ceilings) == (3, 3, {"chat": 2})
        assert ledger.unfinished() == [(second, Shrinkage("chat", {"w2": "n"}))]
        assert (ledger.history(5), ledger.history(1), ledger.history(5, 2)) == ([first, second], [second], [first])


def test_only_ended_operations_are_forgotten(place, monkeypatch):
    monkeypatch.setattr(ledger_module, "KEPT_OPERATIONS", 2)
    with open_ledger(place) as ledger:
        for operation in [begun(ledger) for _ in range(5)][1:]:
            operation.end(OperationState.DONE, 5.0)
            ledger.save(operation, None)
        assert [operation.id for operation in ledger.history(10)] == [1, 4, 5]


def test_history_can_be_read_while_nothing_can_be_written(tmp_path):
    with open_ledger(tmp_path) as ledger:
        first = begun(ledger)
        ledger._database.execute("PRAGMA query_only = ON")
        with pytest.raises(StoreError, match="readonly"):
            begun(ledger)
        assert ledger.history(5) == [first]


def test_a_call_that_comes_after_an_elected_lead_closed_its_ledger_is_refused():
    hurried = Hurried()
    hurried.finish(lambda: None)
    with pytest.raises(StoreError, match="closed its ledger"):
        hurried.call(lambda: None)
