"""Runs every benchmark behind docs/performance.md, one after another, with the flags that its figures were taken with.

Each one's output is kept under .bench/, by the last commit that changed any code. One whose output is there is not run
again, so an interrupted run goes on where it stopped. Exits 1 if a benchmark missed a mark or broke.
"""

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
CODE = ("console", "node_agent", "engine", "kernels", "benchmarks", "constraints.txt")
MET, MISSED, BROKE = "ended well", "missed a mark", "broke"

_GRANITE = "--model ibm-granite/granite-3.1-1b-a400m-instruct"
_DRAFTED = "--model HuggingFaceTB/SmolLM2-1.7B-Instruct --speculate HuggingFaceTB/SmolLM2-135M-Instruct"
_PROSE = "prose '8 streams' '32 streams'"
# In the order of docs/performance.md, except that a head is trained before it is used.
COMMANDS = {
    "cpu_peer": "cpu_peer.py",
    "scheduling": "scheduling.py",
    "relay": "relay.py",
    "cpu": "cpu.py",
    "recovery": "recovery.py",
    "soak": "soak.py",
    "overload-real": "overload.py real",
    "overload-simulated": "overload.py simulated",
    "overload-long-answers": "overload.py simulated-long-answers",
    "loading": "loading.py",
    "parallel": "parallel.py --rounds 5",
    "reload": "reload.py",
    "cache_agents": "cache_agents.py",
    "cache_trace": "cache_trace.py {trace}",
    "cache_speed": "cache_speed.py --rounds 5",
    "disk": "disk.py",
    "hand_off": "hand_off.py",
    "routing": "routing.py",
    "external_routing": "external_routing.py",
    "external_routing-short": "external_routing.py --input-scale 1 --layers 6",
    "grammar": "grammar.py",
    "queue_yield": "queue_yield.py",
    "queue_yield-apart": "queue_yield.py --fleet '--prefill 1 --decode 1'",
    "queue_faults": "queue_faults.py",
    "images": "images.py",
    "train_draft": "train_draft.py {out}/draft",
    "speculation-granite": f"speculation.py {_GRANITE} --cases edits 'tool calls'",
    "speculation-ngram": "speculation.py --tokens 96",
    "speculation-model": f"speculation.py {_DRAFTED} --tokens 48 --batches 4 --mark 1.3 --cases edits prose",
    "speculation-model-32": f"speculation.py {_DRAFTED} --tokens 33 --batches 1 --cases '32 streams'",
    "speculation-head": f"speculation.py --speculate {{out}}/draft/head --tokens 96 --mark 0.95 --cases edits {_PROSE}",
    "interference": "interference.py",
    "disaggregation": "disaggregation.py",
    "preview": "preview.py",
    "autopilot": "autopilot.py",
    "simulation": "simulation.py",
    "console": "console.py --soak 120 --agent-seconds 40",
    "history": "history.py",
    "gpu": "gpu.py",
}


def code_version() -> str:
    """Rewriting the docs with the figures does not change it."""

    def git(*arguments: str) -> str:
        command = ["git", *arguments, "--", *CODE]
        return subprocess.run(command, cwd=FOLDER.parent, capture_output=True, text=True).stdout.strip()

    if git("status", "--porcelain") or not (commit := git("log", "-1", "--format=%h")):
        return time.strftime("uncommitted-%Y%m%d-%H%M%S")
    return commit


def run(command: list[str], kept: Path) -> None:
    """Shows its output, and keeps it with the outcome as the last line."""
    began_s, lines = time.monotonic(), [f"$ {shlex.join(command)}\n"]
    print(lines[0], end="", flush=True)
    whole = [sys.executable, "-u", str(FOLDER / command[0]), *command[1:]]
    with subprocess.Popen(whole, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    # Python exits 1 on an uncaught exception, as a benchmark does on a missed mark.
    raised = any("Traceback (most recent call last)" in line for line in lines)
    outcome = MET if process.returncode == 0 else MISSED if process.returncode == 1 and not raised else BROKE
    kept.write_text(f"{''.join(lines)}\nAfter {time.monotonic() - began_s:.0f} s, it\n{outcome}\n")


def run_each(commands: Mapping[str, list[str]], out: Path) -> dict[str, str]:
    def outcome(kept: Path) -> str:
        return kept.read_text().splitlines()[-1]

    out.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for name, command in commands.items():
        kept = out / f"{name}.txt"
        if not kept.exists() or outcome(kept) == BROKE:
            print(f"\n== {name}", flush=True)
            run(command, kept)
        outcomes[name] = outcome(kept)
    return outcomes


def lacking(trace: Path | None) -> dict[str, str]:
    """The benchmarks that cannot run here, and why."""
    gpu_check = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    reasons = {} if trace else {"cache_trace": "it needs --trace"}
    return reasons | ({"gpu": "it needs a GPU"} if subprocess.run(gpu_check).returncode else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(COMMANDS)}")
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in COMMANDS]:
        parser.error(f"no benchmark is named {unknown[0]}; --help lists them")
    names, out = options.names or list(COMMANDS), FOLDER.parent / ".bench" / code_version()
    reasons = lacking(options.trace)
    commands = {
        name: [word.format(out=out, trace=options.trace) for word in shlex.split(COMMANDS[name])]
        for name in names
        if name not in reasons
    }
    try:
        outcomes = run_each(commands, out)
    except KeyboardInterrupt:
        print(f"\nInterrupted. What ended is in {out}.")
        return 130
    print(f"\nThe outputs are in {out}.")
    for name in names:
        print(f"{name:24} {outcomes.get(name) or 'was not run: ' + reasons[name]}")
    return int(any(outcome != MET for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
