"""Each file of assets/ before its real validator."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.fleet import stoker
from support.namespaces import sandboxed

pytestmark = pytest.mark.full

ASSETS = Path(__file__).parents[2] / "assets"
TOOLS = Path(sys.executable).parent


def passes(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_systemd_unit(tmp_path):
    unit = tmp_path / "stoker-agent.service"
    unit.write_text((ASSETS / unit.name).read_text().replace("/opt/stoker/bin", str(TOOLS)))
    assert unit.name not in passes("systemd-analyze", "verify", unit)  # a misspelt key is only a warning


def test_the_firewall_rules_load_and_replace_themselves(tmp_path):
    networks = ("--trust", "10.0.0.0/24", "--trust", "fd00::/64")
    assert stoker("init", tmp_path, "--model", "some/model", "--host", "10.0.0.1", *networks).returncode == 0
    rules = tmp_path / "stoker.nft"
    rules.write_text(stoker("doctor", "--firewall", "--fleet", tmp_path / "fleet.toml").stdout)
    script = 'PATH=$PATH:/usr/sbin; nft -c -f "$0" && nft -f "$0" && nft -f "$0" && nft list ruleset'
    loaded = passes(*sandboxed(["bash", "-c", script, rules]))
    for rule in ("ip saddr 10.0.0.0/24 accept", "ip6 saddr fd00::/64 accept", "{ 22, 7100, 8000 } accept", "tcp drop"):
        assert loaded.count(rule) == 1, loaded


def test_the_container_file():
    passes(TOOLS / "hadolint", ASSETS / "Containerfile")
    for sources in re.findall(r"^COPY (.*) \S+$", (ASSETS / "Containerfile").read_text(), re.MULTILINE):
        assert all((ASSETS.parent / source).exists() for source in sources.split())


def test_the_kubernetes_manifests():
    assert passes(TOOLS / "kubernetes-validate", "--strict", ASSETS / "kubernetes.yaml").count("INFO") == 3


def test_the_alert_rules_fire_when_they_should(tmp_path):
    shutil.copy(ASSETS / "alerts.yml", tmp_path)
    passes("promtool", "check", "rules", tmp_path / "alerts.yml")
    (tmp_path / "cases.yml").write_text("""
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'stoker_requests_total{model="bad",outcome="failed"}', values: 0+5x20}
      - {series: 'stoker_requests_total{model="bad",outcome="completed"}', values: 0+100x20}
      - {series: 'stoker_requests_total{model="good",outcome="failed"}', values: 0+0x20}
      - {series: 'stoker_requests_total{model="good",outcome="completed"}', values: 0+100x20}
      - {series: 'stoker_tokens_in_flight{model="good",worker="w"}', values: 0+0x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: StokerRequestsFailing
        exp_alerts:
          - exp_labels: {model: bad, severity: critical}
            exp_annotations: {summary: Over 1% of requests for bad fail}
      - eval_time: 15m
        alertname: StokerModelHasNoWorker
        exp_alerts:
          - exp_labels: {model: bad, severity: critical}
            exp_annotations: {summary: No gateway is connected to a worker of bad}
""")
    passes("promtool", "test", "rules", tmp_path / "cases.yml")
