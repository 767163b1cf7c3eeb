from pathlib import Path
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker_agent.placement import worker_specs
from stoker_core.cache_report import TierBudget
from stoker_core.launch import KernelChoice
from stoker_fleet.fleet_file.files import FleetFileError, load_fleet, read_secrets, save_fleet
from stoker_fleet.sizes import MAX_SIZE_BYTES, parse_size, spell_size

EXAMPLE = (Path(__file__).parents[2] / "assets" / "fleet.example.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "fleet.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_fleet(tmp_path / "fleet.toml")

    return load


def test_the_example_reads_as_it_is_meant(load, tmp_path):
    fleet = load(EXAMPLE)
    assert fleet.token_file == str(tmp_path / "token")
    assert [(worker.id, worker.role, worker.model, worker.kv_device) for worker in fleet.nodes[1].workers] == [
        ("gpu-2-a", "decode", "qwen3-8b", 48 * 2**30)
    ]
    save_fleet(fleet, tmp_path / "saved.toml", "saved")
    assert load_fleet(tmp_path / "saved.toml") == fleet


@pytest.mark.parametrize(
    "content",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace('role = "decode"', 'Role = " Decode "'),
        EXAMPLE.replace('kv_device = "48GiB"', 'kv-device = "48 gib"'),
        EXAMPLE.replace('"48GiB"', str(48 * 2**30)),
        EXAMPLE.replace("ttft_ms = 500", 'ttft_ms = "500"').replace(':7100"', ':7100/"'),
    ],
    ids=["BOM", "UTF-16", "CRLF", "case and spaces", "dashes", "bytes", "quoted number and slash"],
)
def test_a_file_as_people_type_it_reads_the_same(load, content):
    assert load(content) == load(EXAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "`version = 1` is missing"),
        ("version = 1", "version = 3", "its version is 3"),
        ("kv_device", "kv_devise", r"nodes\[1\]\.workers\[0\]: unknown key 'kv_devise'; did you mean 'kv_device'"),
        ("transport", "colour", "unknown key 'colour'; use version, name"),
        ('"48GiB"', '"48G"', r"kv_device: '48G' is ambiguous: write 48GiB or 48GB"),
        ('"prefill"', '"prefil"', r"workers\[0\]\.role: .*use prefill, decode or mixed"),
        ('"cuda:1"', '"gpu1"', "use auto, cpu or cuda:N"),
        ('"gpu-1-b"', '"gpu-1-a"', "the id 'gpu-1-a' is used 2 times"),
        ('"gpu-1-b"', '"../escape"', "use up to 63 letters"),
        ('"gpu-1-b"', '"gateway"', "reserved"),
        ('role = "prefill"', 'model = "llama"', "its model 'llama' is not among"),
        ("http://gpu-2.example:7100", "gpu-2.example", "not of the form http://HOST:PORT"),
        ("http://gpu-2.example:7100", "http://0.0.0.0:7100", "not a wildcard"),
        ('api_keys_file = "api-keys"', "", "beyond loopback needs api_keys_file"),
        ('"rack-1"', r'"rack\u001b[2J"', "control character"),
        ("version = 1", "version =\u00a01", r"line 2.*version =\\xa01"),
        ("ttft_ms = 500", "ttft_ms = nan", "ttft_ms must be above 0"),
        ("[targets]", "[targets", "line 11"),
        ('lead = "gpu-1"', 'lead = "gpu-9"', "the lead 'gpu-9' is not among the nodes"),
        ('"advise" ', '"auto" ', "autopilot.mode: .*use off, advise or act"),
        ("[targets]", "[simulation]\n[targets]", "node gpu-1: a simulated fleet .* must be on loopback"),
        ("[targets]", '[simulation]\ngpus = ["v100"]\n[targets]', r"simulation.gpus\[0\]: .*h100 and a100"),
        ("[targets]", "[simulation]\nslowdown = nan\n[targets]", "simulation.slowdown: "),
        ("[targets]", "[simulation]\ngpu = []\n[targets]", "did you mean 'gpus'"),
        ('wire = "auto"', 'wire = "roce"', "wire: .*use auto, rdma, nvlink or tcp"),
        ('routing = "cache"', 'routing = "random"', "routing: .*use cache or round_robin"),
        ('kv_host = "96GiB"', 'kv_disk = "1TB"', r"unknown key 'kv_disk'; it belongs under \[\[nodes\]\]"),
        ('"48GiB"', "0", "kv_device cannot be 0"),
        ('"2TB"', '"9999999PB"', "kv_disk: .*too large"),
        ('["/mnt/nvme0/stoker", "/mnt/nvme1/stoker"]', '"/mnt/nvme0"', "kv_disk_dirs: .*use a list"),
        ("nvme1/stoker", "nvme0/stoker/", "kv_disk_dirs '/mnt/nvme0/stoker' is used 2 times"),
        ('"gpu-1-b"', '"cache-master"', "reserved"),
        ('"gpu-2"', '"cache-storage"', "reserved"),
        ("gpu-1.example:50051", "gpu-1.example", "cluster_cache.master: .*not of the form HOST:PORT"),
        ("gpu-1.example:50051", "http://gpu-1.example:50051", "not of the form HOST:PORT"),
        ("gpu-1.example:50051", "127.0.0.1:50051", "other hosts cannot reach it"),
        ('master_node = "gpu-1"', 'master_node = "gpu-9"', "master_node 'gpu-9' is not among the nodes"),
        ('memory = "32GiB"', 'memory = "1MiB"', "cluster_cache.memory must be at least 16MiB"),
        ('memory = "32GiB"', "", "ssd needs cluster_cache.memory"),
        ("cached_input =", "cached_imput =", r"models\[0\]\.price: .*did you mean 'cached_input'"),
        ("cached_input = 0.05", "cached_input = 0.5", "cached_input is above price.input"),
        (", output = 0.80", "", "price: missing key `output`"),
        ("input = 0.20", 'input = "$0.20"', "price.input: .*no currency"),
        ("input = 0.20", "input = nan", "price.input: "),
        ("2.50", '"2,50"', "gpu_hour_price: .*as in 0.60"),
        ("ttft_ms = 500", "gpu_hour_price = 2", "it belongs at the top"),
        ('["@cf/qwen/qwen3-8b"]', '["qwen3-8b"]', "the model name 'qwen3-8b' is used 2 times"),
        ('["@cf/qwen/qwen3-8b"]', '"qwen"', "aliases: .*use a list"),
        *(("*.images.example", host, "image_hosts is HOST") for host in ("*", "https://a.example", "a:70000", "::1")),
        ("keep_hours = 72", "keep_hour = 72", "queue: .*did you mean 'keep_hours'"),
        ("keep_hours = 72", "keep_hours = 0", "queue.keep_hours: .*from 0.001"),
        ("keep_hours = 72", 'webhook_url = "https://a.example"', "give both webhook_url and webhook_key_file"),
        ('memory = "32GiB"', 'memroy = "32GiB"', "did you mean 'memory'"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, old, new, message):
    with pytest.raises(FleetFileError, match=rf"fleet\.toml: .*{message}"):
        load(EXAMPLE.replace(old, new))


def test_a_gateway_beyond_loopback_may_rely_on_the_lead_s_keys(load):
    gateway = load(EXAMPLE.replace('api_keys_file = "api-keys"', "require_key = true")).nodes[0].gateway
    assert (gateway.api_keys_file, gateway.require_key) == (None, True)


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([line for line in EXAMPLE.splitlines() if " = " in line]),
    st.sampled_from(["[]", "{}", "[1]", "{a = 1}", "true", "-1", "1e400", "1979-05-27", '""', '"~nobody-here"'])
    | st.text(max_size=12).map(lambda text: f'"{text}"'),
)
def test_any_value_is_taken_or_refused_without_a_crash(load, line, value):
    try:
        assert load(EXAMPLE.replace(line, f"{line.partition(' = ')[0]} = {value}")).version == 1
    except FleetFileError as error:
        assert "fleet.toml" in str(error)


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("64MiB", 2**26), ("2TB", 2 * 10**12), ("1.5 gib", 3 * 2**29), ("64Mi", 2**26), ("12 B", 12)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GB", "1.5", "64M", "MiB", "1e9", "64 MiBs"])
def test_what_is_not_clearly_a_size_is_refused(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_size(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 1024), st.sampled_from([1, 7, 1000, 1024]), st.integers(0, 5))
def test_a_spelled_size_reads_back_exactly(count, base, power):
    size = min(count * base**power, MAX_SIZE_BYTES)
    assert parse_size(spell_size(size)) == size


def test_secrets_are_read_as_typed_and_weak_ones_refused(tmp_path):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbf# team\r\n  0123456789abcdef  \r\n\r\n")
    assert read_secrets(str(file)) == ["0123456789abcdef"]
    file.write_text("short")
    with pytest.raises(FleetFileError, match="16 to 512"):
        read_secrets(str(file))


def test_a_hosts_workers_share_out_its_cores(load):
    fleet = load(EXAMPLE.replace('device = "cuda:1"', 'device = "cuda:0"'))
    shares = [[(s.threads, s.peer_index, s.peer_count) for s in worker_specs(fleet, node, 7)] for node in fleet.nodes]
    assert shares == [[(4, 0, 2), (3, 1, 2)], [(7, 0, 1)]]


def test_a_nodes_workers_share_out_its_disk_tier(load, tmp_path):
    fleet = load(EXAMPLE.replace("/mnt/nvme1/stoker", "spare").replace('"cache"', '"Round-Robin"'))
    (first, second), (lone,) = (worker_specs(fleet, node, 8) for node in fleet.nodes)
    assert first.kv_budget == second.kv_budget == TierBudget(None, 10**12, 2 * 10**12, 400 * 10**6)
    assert first.kv_disk_dirs == ("/mnt/nvme0/stoker/gpu-1", str(tmp_path / "spare" / "gpu-1"))
    assert lone.kv_budget == TierBudget(96 * 2**30, 0, 0, 500 * 10**6)
    assert (lone.kv_disk_dirs, lone.kv_cluster_master) == (("/var/lib/stoker/nodes/gpu-2/kv",), "gpu-1.example:50051")
    assert fleet.nodes[0].gateway.routing == "round_robin"


@pytest.mark.parametrize("choice", get_args(KernelChoice))
def test_every_choice_of_kernels_can_be_written(load, choice):
    for typed in (choice, choice.upper().replace("_", "-")):
        fleet = load(EXAMPLE.replace('kv_host = "96GiB"', f'kernels = "{typed}"'))
        assert fleet.nodes[1].workers[0].kernels == choice
