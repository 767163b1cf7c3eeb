"""Proposals that change which weights workers hold."""

import math

from stoker_agent.lead.crew import Crew
from stoker_agent.lead.draft_fit import ask_draft_needs, draft_effects, require_no_overlap, serving_draft
from stoker_agent.lead.external_rules import check_reloadable, check_restorable, describe_swaps
from stoker_agent.lead.fit import UNDRAFTED, Drafted, fit, load_s
from stoker_agent.lead.placing import Target, Wanted, lacks_folder
from stoker_agent.lead.plans import Reassignment, Withdrawal
from stoker_agent.lead.proposal import Proposal, model_command, pool_sizes, running, served_by
from stoker_agent.lead.rollout import Canary, Rollout
from stoker_core.errors import StokerError
from stoker_core.external import external_version
from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.operation import Move, Operation, Reload, Rollback
from stoker_fleet.preview import Preview, command
from stoker_fleet.previews.direct import describe_pools, empty_pool_warning
from stoker_fleet.sizes import about_size
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.stored import SourceFacts, Version

_DESCRIBE_TIMEOUT_S = 55.0
_DEFAULTS = Reload("", "")
_BROKEN = (State.DOWN, State.STALLED)


async def propose_reload(crew: Crew, change: Reload) -> Proposal:
    old = _serving_version(crew, change.model)
    release, in_use = crew.release(change.model), {worker.version for worker in crew.workers(change.model)}
    if release and len(in_use.intersection(release.version_ids)) > 1:
        raise StokerError(f"a rollout has left {change.model} on two versions; run `stoker rollback` first")
    wanted, drafted, fetching = await (_look_at_external if old.is_external else _look_at_source)(crew, change, old)
    plan = _rollout(crew, change.model, wanted, change, drafted)
    words = ["reload", change.source]
    words += ["--canary", f"{change.canary_share * 100:g}%"] if change.canary_share else []
    words += ["--canary-for", f"{change.canary_s:g}"] if change.canary_s != _DEFAULTS.canary_s else []
    words += ["--swap"] if change.swap else []
    summary = f"Reload {change.model} from {change.source}"
    return _rollout_proposal(crew, plan, summary, fetching, words, drafted)


async def _look_at_source(crew: Crew, change: Reload, old: Version) -> tuple[Wanted, Drafted, str]:
    """With the first line of the preview."""
    facts = await _describe(crew, crew.workers(change.model), change.source)
    wanted = Wanted(facts.source, None, facts.weight_bytes)
    draft = await ask_draft_needs(crew, change.model, wanted, crew.workers(change.model))
    fetching = f"Each node first fetches and checks {about_size(facts.weight_bytes)} of {facts.family} weights"
    return wanted, Drafted(draft, draft), fetching


async def _look_at_external(crew: Crew, change: Reload, old: Version) -> tuple[Wanted, Drafted, str]:
    check_reloadable(crew, change.model)
    check_restorable(crew, change.model, old)
    if change.source == old.source and all(worker.version == old.id for worker in crew.workers(change.model)):
        remedy = "another engine's version is its source's name, so give new weights a new path"
        raise StokerError(f"{change.model} already serves {change.source}: {remedy}")
    return Wanted(change.source, external_version(change.source)), UNDRAFTED, describe_swaps(crew, change.model)


def propose_rollback(crew: Crew, change: Rollback, drafted: Drafted = UNDRAFTED) -> Proposal:
    release = crew.release(change.model)
    _check_still_served(change, (release.candidate or release.current) if release else None)
    # If a rollout could not be undone, its old version is still called current, and that is the one to go back to.
    target = (release.current if release.candidate else release.previous) if release else None
    if target is None:
        raise StokerError(f"{change.model} has not been reloaded, so there is no version to go back to")
    reload = Reload(change.model, target.source, drain_s=change.drain_s)
    plan = _rollout(crew, change.model, Wanted.of(target), reload, drafted)
    if release and release.candidate:
        plan.old = release.candidate
    summary = f"Roll {change.model} back to version {target.id}"
    return _rollout_proposal(crew, plan, summary, f"It came from {target.source}", ["rollback"], drafted)


def propose_withdrawal(crew: Crew, change: Rollback, operation: Operation, rollout: Rollout) -> Proposal:
    _check_still_served(change, rollout.new)
    old, workers = rollout.old, crew.workers(change.model)
    warm = sum(worker.version == old.id and worker.state is State.READY for worker in workers)
    changed = [worker for worker in workers if worker.version != old.id]
    in_canary = rollout.trial is not None and not rollout.trial.passed
    effects = [
        f"Calls off operation {operation.id}, which {operation.actor} began",
        f"New requests go to version {old.id} at once: it is still warm on {counted(warm, 'worker')}"
        if in_canary or not changed
        else f"Both versions serve until the workers are back; {old.id} is still warm on {counted(warm, 'worker')}",
        f"Going back to it: {counted(len(changed), 'worker')}",
        f"Their running requests ({running(changed)}) finish on the new version; no KV crosses versions",
    ]
    summary, warning = f"Roll {change.model} back to version {old.id}", f"This ends the rollout of {change.model}"
    preview = Preview(summary, effects, warning, model_command(crew, change.model, "rollback"), change.model)
    return Proposal(preview, Withdrawal(change.model, operation.id), [change.model])


def _check_still_served(change: Rollback, newest: Version | None) -> None:
    """Or a rollback that comes just after the lead's own would go back one version too far."""
    if change.away_from and (newest is None or newest.id != change.away_from):
        raise StokerError(f"{change.model} has left version {change.away_from} already")


async def propose_move(crew: Crew, change: Move) -> Proposal:
    view = crew.view()
    worker = next((each for each in view.workers if each.id == change.worker), None)
    if worker is None:
        raise StokerError(f"the fleet has no worker {change.worker!r}")
    if worker.model == change.model:
        raise StokerError(f"{worker.id} already serves {change.model}")
    require_no_overlap(crew, worker.id, change.model)
    wanted = served_by(crew, change.model)
    if not wanted.weight_bytes:
        wanted.weight_bytes = (await _describe(crew, [worker], wanted.source)).weight_bytes
    old_draft = (await serving_draft(crew, worker.model)).old
    drafted = Drafted(old_draft, await ask_draft_needs(crew, change.model, wanted, [worker]))
    (target,) = fit(crew.config, view, [worker], wanted.weight_bytes, drafted=drafted)
    former = crew.version(worker.model)
    plan = Reassignment(change.model, wanted, [target], change.drain_s, (worker.model, former) if former else None)

    def ready(model: str) -> list[Role]:
        return [each.role for each in crew.workers(model) if each.state is State.READY and each.id != worker.id]

    left, joined = pool_sizes(ready(worker.model)), pool_sizes([*ready(change.model), worker.role])
    effects = [
        f"{worker.model} is left with: {describe_pools(left)}",
        f"{change.model} will have: {describe_pools(joined)}",
        f"Its running requests ({running([worker])}) move with their KV, or finish first",
        *draft_effects(drafted.new),
    ]
    if (seconds := load_s([worker], wanted.weight_bytes, drafted)) is not None:
        effects.append(f"Predicted load time: {seconds:.0f} s, once its node has the files")
    stranded = worker.model if worker.state is State.READY and not any(left.values()) else None
    warning = f"No worker will be left to serve {stranded}" if stranded else empty_pool_warning(left)
    words = command("move", worker.id, "--to", change.model)
    preview = Preview(f"Move {worker.id} from {worker.model} to {change.model}", effects, warning, words, stranded)
    return Proposal(preview, plan, [change.model, worker.model])


def propose_catching_up(model: str, version: Version, behind: list[WorkerStatus]) -> Proposal:
    """They take no traffic as they are, so all swap at once."""
    targets = [Target(worker.id, worker.node, beside=False) for worker in behind]
    summary = f"Bring {counted(len(behind), 'worker')} of {model} to version {version.id}"
    plan = Reassignment(model, Wanted.of(version), targets, _DEFAULTS.drain_s)
    return Proposal(Preview(summary, [], None, ""), plan, [model])


def _serving_version(crew: Crew, model: str) -> Version:
    if not crew.workers(model):
        raise StokerError(f"{model} has no workers; add one with `stoker scale` or `stoker move`")
    if (version := crew.version(model)) is None:
        raise StokerError(f"no worker has loaded {model} yet; if none can, correct its source in the fleet file")
    return version


async def _describe(crew: Crew, workers: list[WorkerStatus], source: str) -> SourceFacts:
    """On a node that will load it: a folder need not exist on the lead's host, nor on more than one."""
    heard = {node.id for node in crew.view().nodes if not node.stale}
    node_ids = list(dict.fromkeys(worker.node for worker in workers if worker.node in heard))
    if not node_ids:
        raise StokerError("none of the nodes that it concerns can be reached")
    for node_id in node_ids:
        try:
            return await crew.client.link(node_id).ask("/v1/describe", source, SourceFacts, _DESCRIBE_TIMEOUT_S)
        except StokerError as error:
            if not lacks_folder(source, str(error)):
                raise
    raise StokerError(f"the model folder {source} does not exist on {' or '.join(node_ids)}")


def _rollout(crew: Crew, model: str, wanted: Wanted, change: Reload, drafted: Drafted) -> Rollout:
    old, workers, release = _serving_version(crew, model), crew.workers(model), crew.release(model)
    first = _canaries(workers, change.canary_share) if change.canary_share else []
    ordered = [*_alternating(first), *_alternating([worker for worker in workers if worker not in first])]
    if wanted.external:
        targets = [Target(each.id, each.node, beside=False, broken=each.state in _BROKEN) for each in ordered]
    else:
        targets = fit(crew.config, crew.view(), ordered, wanted.weight_bytes, swap=change.swap, drafted=drafted)
    trial = Canary(len(first), change.canary_share, change.canary_s) if change.canary_share else None
    return Rollout(model, old, release.previous if release else None, wanted, targets, change.drain_s, trial)


def _canaries(workers: list[WorkerStatus], share: float) -> list[WorkerStatus]:
    """That share of each pool, but never all of one."""
    ready = [worker for worker in workers if worker.state is State.READY]
    if len(ready) < 2:
        raise StokerError("a canary needs two ready workers, one for each version")
    pools = [[worker for worker in ready if worker.role is role] for role in Role]
    chosen = [worker for pool in pools for worker in pool[: min(math.ceil(share * len(pool)), len(pool) - 1)]]
    return chosen or ready[-1:]


def _alternating(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    """So that each version has pools in the fleet's proportions all the way through."""
    pools = [[worker for worker in workers if worker.role is role] for role in Role]
    place = {worker.id: (index + 0.5) / len(pool) for pool in pools for index, worker in enumerate(pool)}
    return sorted(workers, key=lambda worker: place[worker.id])


def _rollout_proposal(
    crew: Crew, plan: Rollout, summary: str, first_effect: str, words: list[str], drafted: Drafted
) -> Proposal:
    workers = crew.workers(plan.model)
    beside = sum(target.beside for target in plan.targets)
    swaps = len(plan.targets) - beside
    effects = [first_effect, *draft_effects(drafted.new)]
    if beside:
        effects.append(f"Loading beside the old weights, which serve meanwhile: {counted(beside, 'worker')}")
    if swaps:
        effects.append(f"Draining and swapping, {plan.swaps_at_once} at a time: {counted(swaps, 'worker')}")
    if plan.trial:
        share, duration_s = plan.trial.share, plan.trial.duration_s
        effects.append(
            f"Canary: {counted(plan.trial.workers, 'worker')} with {share * 100:g}% of requests for {duration_s:g} s"
        )
    if not plan.wanted.external and (seconds := load_s(workers, plan.wanted.weight_bytes, drafted)) is not None:
        turns = max(1, math.ceil(swaps / plan.swaps_at_once))
        effects.append(
            f"Predicted load time: {seconds:.0f} s a worker, {turns * seconds:.0f} s in all"
            + (", plus draining" if swaps else "")
        )
    effects.append(f"Running requests ({running(workers)}) finish on version {plan.old.id}, which a failure restores")
    if plan.drain_s != _DEFAULTS.drain_s:
        words = [*words, "--drain-for", f"{plan.drain_s:g}"]
    preview = Preview(summary, effects, _rollout_warning(crew, plan, workers), model_command(crew, plan.model, *words))
    return Proposal(preview, plan, [plan.model])


def _rollout_warning(crew: Crew, plan: Rollout, workers: list[WorkerStatus]) -> str | None:
    concerned = {worker.node for worker in workers}
    nodes = [node for node in crew.view().nodes if node.id in concerned]
    ready = {worker.id for worker in workers if worker.state is State.READY}
    warnings = []
    if len(ready) == 1 and any(target.worker in ready and not target.beside for target in plan.targets):
        warnings.append("New requests wait while the only worker swaps")
    if silent := [node.id for node in nodes if node.stale]:
        warnings.append(f"Not answering, so to be reloaded when back: {', '.join(silent)}")
    if broken := [target.worker for target in plan.targets if target.broken]:
        warnings.append(f"Not serving, so left behind if they fail: {', '.join(broken)}")
    stores = {node.id: {each.version.id for each in node.status.store.versions} for node in nodes if node.status}
    for version_id in () if plan.wanted.external else filter(None, (plan.old.id, plan.wanted.version_id)):
        if bare := [node_id for node_id, held in stores.items() if version_id not in held]:
            warnings.append(f"Version {version_id} would have to come from its source again on: {', '.join(bare)}")
    return ". ".join(warnings) or None
