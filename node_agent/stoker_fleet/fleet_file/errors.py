"""Says what is wrong with a fleet file, in the words of its author."""

import difflib
import re
import tomllib

import msgspec

from stoker_core.speculation.settings import MAX_DRAFT_TOKENS
from stoker_core.tls import TlsFiles
from stoker_fleet import config
from stoker_fleet.fleet_file.external_entries import EXTERNAL_KEYS
from stoker_fleet.view import Targets

_TABLES: dict[str, type[msgspec.Struct]] = {
    "$": config.FleetConfig,
    "targets": Targets,
    "tls": TlsFiles,
    "autopilot": config.AutopilotEntry,
    "simulation": config.SimulationEntry,
    "cluster_cache": config.ClusterCacheEntry,
    "webhooks": config.WebhookEntry,
    "history": config.HistoryEntry,
    "queue": config.QueueEntry,
    "price": config.PriceEntry,
    "split": config.SplitEntry,
    "models": config.ModelEntry,
    "nodes": config.NodeEntry,
    "gateway": config.GatewayEntry,
    "workers": config.WorkerEntry,
}
_HINTS = {
    "role": "prefill, decode or mixed",
    "engine": "stoker, vllm, sglang, llama.cpp or auto",
    "hand_off": "nixl or mooncake with vLLM, or sglang",
    "command": 'a list of words, or one string, such as "llama-server -m {source} --port {port} --metrics"',
    "environment": 'a table of up to 256 variables, such as { HF_HOME = "/data/hf" }',
    "split": '{ to = "another-model", percent = 10 }',
    "percent": "a number from 0 to 100, without quotes or a % sign",
    "mode": "off, advise or act",
    "gpus": "a list of h100 and a100",
    "transport": "auto, mooncake or tcp",
    "wire": "auto, rdma, nvlink or tcp",
    "routing": "cache or round_robin",
    "kv_disk_dirs": 'a list of up to 64 folders, such as ["/mnt/nvme0", "/mnt/nvme1"]',
    "device": "auto, cpu or cuda:N, or cuda:N,M for several ranks",
    "kernels": "auto, reference, cpu, cpu_bf16 or triton",
    **dict.fromkeys(("graphs", "overlap", "require_key", "watch_only"), "true or false, without quotes"),
    "speculate": '"ngram", or the folder or Hugging Face id of a draft model or an EAGLE-3 head',
    "speculate_tokens": f'"auto" or a whole number from 0 to {MAX_DRAFT_TOKENS}, without quotes',
    "kv_dtype": "float32, float16, bfloat16 or float8",
    "webhooks": "up to 8 tables, each headed [[webhooks]]",
    "format": "plain, slack or pagerduty",
    "min_severity": "warning or critical",
    "keep_hours": "a number of hours from 1 to 2160",
    "queue.keep_hours": "a number of hours from 0.001 to 2160",
    "trusted_networks": 'a list of up to 256 networks, such as ["10.0.0.0/24"]',
    "aliases": 'a list of up to 64 names, such as ["@cf/moonshotai/kimi-k2.5"]',
    "image_hosts": 'a list of up to 256 hosts, such as ["images.example.com"]',
    "price": "{ input = 0.60, cached_input = 0.10, output = 3.00 }, each for a million tokens",
    **dict.fromkeys(
        ("input", "cached_input", "output", "gpu_hour_price"), "a number from 0 to 1000000 with no currency, as in 0.60"
    ),
    "id": "up to 63 letters, digits, '.', '_' and '-', starting with a letter or digit",
}
_HOMES = {  # of keys that are easy to put in the wrong table
    **dict.fromkeys(("kv_device", "kv_host", "graphs", "overlap"), "under [[nodes.workers]]"),
    **dict.fromkeys(("kv_disk", "kv_disk_dirs", "kv_disk_write_per_s"), "under [[nodes]], above that node's workers"),
    **dict.fromkeys(("routing", "image_hosts", "api_keys_file", "require_key"), "under [nodes.gateway]"),
    **dict.fromkeys(("aliases", "price", "speculate", "speculate_tokens"), "under [[models]]"),
    **dict.fromkeys(("webhook_url", "webhook_key_file"), "under [queue]"),
    **dict.fromkeys(("keep_hours", "max_size"), "under [history] or [queue]"),
    **dict.fromkeys(
        ("routing_key", "integration_key", "key"), "in a file of its own, which a webhook's key_file names"
    ),
    **dict.fromkeys(
        ("wire", "gpu_hour_price", "store", "store_password_file", "trusted_networks", "weights_per_s"),
        "at the top, above every table",
    ),
    "zone": "under [[nodes]], above that node's workers",
    **dict.fromkeys(("reserved_for", *set(EXTERNAL_KEYS) - {"url"}), "under [[nodes.workers]]"),
    **dict.fromkeys(("engine", "hand_off", "split"), "under [[models]]"),
    "api_key": "in a file of its own, which a worker's api_key_file or a gateway's api_keys_file names",
    "watch_only": "at the top, above every table",
}
_OTHER_NAMES = {
    "env": ("environment",),
    "cmd": ("command",),
    "args": ("command",),
    "base_url": ("url",),
    "api_key_file": ("api_keys_file",),
    "api_keys_file": ("api_key_file",),
}


def line_of(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Escaped, because the culprit is often a curly quote or a no-break space from a web page."""
    place = re.search(r"at line (\d+)", str(error))
    if not place:
        return ""
    *above, line = text.split("\n")[: int(place[1])]
    table = next((each for each in reversed(above) if each.lstrip().startswith("[")), "")
    may_be_secret = re.search("webhook|store|postgres|environment|api.key|hf.token|://.*@", (table + line).lower())
    if may_be_secret and not line.lstrip().startswith("["):
        key = re.match(r"(\s*\w{1,20}\s*=)?", line)
        assert key is not None
        line = key[0] + re.sub(r"[A-Za-z0-9]", "*", line[key.end() :])
    return ": " + ascii(line[:120])


def explain(error: msgspec.ValidationError) -> str:
    problem, _, place = str(error).partition(" - at `$.")
    place = place.removesuffix("`")
    leaf = re.sub(r"\[(\d+|\.\.\.)\]", "", place).rpartition(".")[2] or "$"
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
        known = _TABLES[leaf].__struct_fields__
        close = difflib.get_close_matches(unknown[1], known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
        if meant := next((key for key in _OTHER_NAMES.get(unknown[1], ()) if key in known), None):
            hint = f"did you mean {meant!r}?"
        elif unknown[1] in _HOMES:
            hint = f"it belongs {_HOMES[unknown[1]]}"
        problem = f"unknown key {unknown[1]!r}; {hint}"
    elif leaf in _HINTS:
        problem = f"{problem.partition(' matching regex')[0]}; use {_HINTS.get(place, _HINTS[leaf])}"
    problem = problem.replace("Object missing required field", "missing key")
    return f"{place}: {problem}" if place else problem
