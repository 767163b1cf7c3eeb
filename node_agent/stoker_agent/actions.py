"""Records what operators and the lead ask of a node. Polls carry it out, under this agent or the next."""

from typing import assert_never

from stoker_agent.node import Node
from stoker_core.errors import StokerError
from stoker_core.protocol import Availability
from stoker_fleet.action import Action, Verb
from stoker_fleet.event import by
from stoker_fleet.orders import AddWorker, Assign, Fetch, Instruction, Order, Publish, Retire, SetRole, StopFetch
from stoker_fleet.release import Release
from stoker_fleet.state import Pin


def record_action(node: Node, action: Action) -> None:
    if action.node != node.id:
        raise StokerError(f"{node.id} has no {action.worker or action.node!r}")
    store, subject = node.store, action.worker or node.id
    workers = {action.worker: node.worker(action.worker)} if action.worker else node.workers
    if action.worker:
        workers[action.worker].check_incarnation(action.incarnation)
    if action.verb is Verb.RESTART:
        able = [worker for worker in workers.values() if worker.kind.owns_server]
        for worker in able or workers.values():  # a node's restart passes over adopted servers, unless it has no other
            worker.ask_restart(action.drain_s)
    elif action.verb in (Verb.PIN, Verb.UNPIN):
        for worker in workers.values():
            worker.set_pin(Pin.PINNED if action.verb is Verb.PIN else None)
    elif action.verb is Verb.UNCORDON:
        if action.worker and store.availability(node.id) is not Availability.OPEN:
            raise StokerError(f"its whole node is cordoned: run `stoker uncordon {node.id}`")
        node.before_uncordon(action.worker)  # refuses while its GPU needs a person
        for each in {subject, *workers}:
            store.set_availability(each, Availability.OPEN)
    elif action.verb not in (Verb.CORDON, Verb.DRAIN):
        raise StokerError(f"{action.verb} cannot be recorded for later")
    elif store.availability(subject) is not Availability.DRAINING:  # a cordon must not call off a drain
        store.set_availability(subject, Availability.DRAINING if action.verb is Verb.DRAIN else Availability.CORDONED)
    store.journal(subject, f"{action.verb} asked for{by(action.actor)}", action.actor)


def record_order(node: Node, order: Order) -> None:
    if order.epoch < node.store.epoch:
        raise StokerError(f"{node.id} follows a later lead (epoch {node.store.epoch}, not {order.epoch})")
    if order.epoch > node.store.epoch:
        node.store.raise_epoch(order.epoch)
    if order.instruction:
        _follow(node, order.instruction, order.actor)
        node.keeper.claim()


def _follow(node: Node, instruction: Instruction, actor: str) -> None:
    match instruction:
        case Fetch():
            node.machine.models.start_pull(instruction.key, instruction.source, instruction.version_id)
        case StopFetch():
            node.machine.models.stop_pull(instruction.key)
        case Publish():
            _publish(node, instruction.release)
        case Assign():
            node.worker(instruction.worker).assign(instruction, node.roster.origin(instruction.model))
        case SetRole():
            node.worker(instruction.worker).change_role(instruction.role, actor)
        case AddWorker():
            if instruction.worker not in node.workers:
                node.add_worker(instruction, actor)
                node.store.journal(instruction.worker, f"added on {instruction.device}{by(actor)}", actor)
            elif node.workers[instruction.worker].status().model != instruction.model:
                raise StokerError(f"{node.id} already has a {instruction.worker}, of another model")
        case Retire():
            worker = node.workers.get(instruction.worker)
            if worker and worker.generations.record.retiring == instruction.undo:
                worker.set_retiring(not instruction.undo)
                what = "kept" if instruction.undo else "told to retire"
                node.store.journal(instruction.worker, f"{what}{by(actor)}", actor)
        case _:
            assert_never(instruction)


def _publish(node: Node, release: Release) -> None:
    if node.roster.origin(release.model) != release.origin:
        raise StokerError(f"the fleet file of {node.id} gives {release.model} another source than the lead's does")
    known = node.store.releases.get(release.model)
    if known is None or known.serial < release.serial:
        node.store.releases.save(release.model, release)
