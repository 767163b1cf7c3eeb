"""What `test_rack.py` runs in its sandbox. The database, the load balancer and the clients are on the bridge."""

import http.client
import itertools
import json
import os
import signal
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from support.fleet import eventually
from support.leaks import unpacked
from support.namespaces import NETWORK, OWN_ADDRESS, Host, make_bridge
from support.postgres import Postgres

STOKER = [sys.executable, "-m", "stoker_console"]
ASSETS = Path(__file__).parents[2] / "assets"
FRONT = "http://127.0.0.1:8080"
RUN_PATH = "/client/v4/accounts/any/ai/run/model"
ROLES = {"a": "prefill", "b": "decode", "c": "decode", "d": "prefill"}
PATIENCE_S = 180
DYING_S = 0.25  # a killed process's socket takes connections for a moment longer
PASSWORD, HOOK_PATH, HOOK_KEY = "the pass phrase of the store", "T0/the-secret-of-a-webhook", "the-bearer-of-a-webhook"
BEGAN_S = time.monotonic()


def say(words):
    print(f"{time.monotonic() - BEGAN_S:5.1f} s  {words}", flush=True)


def send(url, body, token, context=None, timeout_s=PATIENCE_S):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    return opener.open(request, timeout=timeout_s)


def post(*arguments):
    with send(*arguments) as response:
        return response.read()


class Rack:
    def __init__(self, folder):
        self.folder, self.hosts = folder, {name: Host(name, number) for number, name in enumerate(ROLES, 1)}
        self.doomed_pid, self.killed_at_s, self.kill_lock = None, None, threading.Lock()  # of b's gateway

    def command(self, name, *words):
        return [*self.hosts[name].prefix, *STOKER, *map(str, words)]

    def environment(self, name):
        return os.environ | {"STOKER_FLEET": str(self.folder / name / "fleet.toml")}

    def stoker(self, name, *words):
        done = subprocess.run(self.command(name, *words), env=self.environment(name), capture_output=True, text=True)
        assert done.returncode == 0, f"{words} on {name}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def status(self, name="a"):
        command = self.command(name, "status", "--json")
        return json.loads(subprocess.run(command, env=self.environment(name), capture_output=True).stdout or "{}")

    def edit(self, change):
        file = self.folder / "a" / "fleet.toml"
        file.write_text(change(file.read_text()))

    def set_up(self, model, store):
        first = self.hosts["a"].address
        flags = ["--model", model, "--host", first, "--trust", NETWORK, "--node", "a", "--state-dir", "state"]
        self.stoker("a", "init", self.folder / "a", *flags)
        (self.folder / "a" / "store.password").write_text(PASSWORD)
        (self.folder / "a" / "hook.key").write_text(HOOK_KEY)
        top = f'store = "{store}"\nstore_password_file = "store.password"\ntransport = "mooncake"\n'
        cache = f'[cluster_cache]\nmaster = "{first}:50051"\nmaster_node = "a"\nmemory = "64MiB"\n\n'
        hook = f'[[webhooks]]\nurl = "http://{OWN_ADDRESS}:9/{HOOK_PATH}"\nkey_file = "hook.key"\n\n'  # it refuses
        self.edit(lambda text: top + text.replace("[[models]]\n", f'{cache}{hook}[[models]]\nname = "model"\n'))
        self.start_agent("a")
        for name, host in list(self.hosts.items())[1:]:
            gateway = ["--gateway-port", 8000] if name == "b" else []
            invite = self.command("a", "invite", name, "--host", host.address, *gateway)
            with subprocess.Popen(invite, env=self.environment("a"), stdout=subprocess.PIPE, text=True) as waiting:
                waiting.stdout.readline()
                self.stoker(name, "join", self.folder / name, waiting.stdout.readline().split()[-1])
                waiting.stdout.read()
            self.start_agent(name)
        self.token = (self.folder / "a" / "token").read_text().strip()
        self.context = ssl.create_default_context(cafile=self.folder / "a" / "ca.pem")
        self.wait_until_ready("abcd")
        self.stoker("a", "apply", "--yes", "--settle", 0)
        for name, role in ROLES.items():
            self.stoker("a", "role", f"{name}-0", role, "--yes")
        self.key = json.loads(self.stoker("a", "keys", "create", "team", "--yes", "--json"))["secret"]

    def start_agent(self, name):
        subprocess.Popen(self.command(name, "agent", "--node", name), env=self.environment(name))

    def wait_until_ready(self, names):
        def are_ready():
            return {each["node"] for each in self.status().get("workers", ()) if each["state"] == "ready"} >= set(names)

        eventually(are_ready, f"the workers of {names}")

    def acting(self, names):
        """Those of them that say they lead."""

        def acts(name):
            with suppress(OSError):
                url = f"https://{self.hosts[name].address}:7100/v1/read/leadership"
                return json.loads(post(url, None, self.token, self.context, 5))["acting"]

        return [name for name in names if acts(name)]

    def wait_for_lead(self, names):
        eventually(lambda: self.acting(names), f"a lead among {names}")

    def acts_behind_partition(self, name):
        """Asked on the host itself."""
        curl = ["curl", "-sSf", "--noproxy", "*", "--cacert", self.folder / "a" / "ca.pem", "-d", "null", "-H", "@-"]
        url, header = (
            f"https://{self.hosts[name].address}:7100/v1/read/leadership",
            f"Authorization: Bearer {self.token}",
        )
        answer = subprocess.check_output([*self.hosts[name].prefix, *curl, url], input=header.encode())
        return json.loads(answer)["acting"]

    def start_load_balancer(self):
        text = (ASSETS / "haproxy.cfg").read_text().replace("maxconn 20000", "maxconn 100")
        text += "    http-after-response set-header x-gateway %s\n"
        for example, name in (("gpu-1", "a"), ("gpu-2", "b")):
            address = self.hosts[name].address
            checked = f"{address}:8000 ssl verify required ca-file {self.folder}/a/ca.pem"
            text = text.replace(f"{example}.example:8000", checked)
        (config := self.folder / "haproxy.cfg").write_text(text)
        subprocess.Popen(["/usr/sbin/haproxy", "-db", "-f", config])

        def serves():
            with suppress(OSError):
                return post(f"{FRONT}/v1/completions", {"model": "model", "prompt": "a", "max_tokens": 1}, self.key)

        eventually(serves, "the load balancer")

    def gateway_of_b(self):
        _, gateway = self.status()["gateways"]
        return gateway

    def kill_if_doomed(self):
        with self.kill_lock:
            if self.doomed_pid and not self.killed_at_s:
                os.kill(self.doomed_pid, signal.SIGKILL)
                self.killed_at_s = time.monotonic()

    def check_no_secret_gets_out(self):
        named = json.loads(self.stoker("a", "tokens", "create", "ana", "--json"))["token"]
        post(f"https://{self.hosts['a'].address}:7100/v1/read/leadership", None, named, self.context)
        bundle, backup = self.folder / "all.stoker", self.folder / "all.backup"
        commands = [("export", bundle, "--since", "1h"), ("backup", backup), ("status", "--json"), ("logs",)]
        commands.append(("check", self.folder / "a" / "fleet.toml", "--json"))
        shown = {words[0]: self.stoker("a", *words).encode() for words in commands}
        logs = list(self.folder.glob("?/state/nodes/*/*.log"))
        shown |= {file: unpacked(file) for file in (bundle, bundle.with_suffix(".md"), backup, *logs)}
        assert len(logs) > 8 and b"team" in shown[backup] and b"d-0" in shown[bundle]
        secrets = (self.token, named, self.key, PASSWORD, HOOK_PATH, HOOK_KEY, "PRIVATE KEY")
        assert [(where, each) for where, data in shown.items() for each in secrets if each.encode() in data] == []


@contextmanager
def traffic(rack, answers):
    """Only streams on the killed gateway may fail, and none is sent twice. Gives the batches that were acknowledged."""
    stop, batches, counter, cut = threading.Event(), [], itertools.count(), []

    def check(response, expected):
        lines = response.read().splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
        assert "error" not in chunks[-1], chunks[-1]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected

    def stream():
        while not stop.wait(0.3):
            prompt, expected = answers[next(counter) % len(answers)]
            body = {"model": "model", "prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
            began_s, gateway = time.monotonic(), None
            try:
                with send(f"{FRONT}/v1/completions", body | {"stream": True}, rack.key) as response:
                    if (gateway := response.headers["x-gateway"]) == "gpu-2":
                        rack.kill_if_doomed()
                    check(response, expected)
            except (OSError, http.client.IncompleteRead) as error:
                gateway = gateway or getattr(error, "headers", {}).get("x-gateway")
                with rack.kill_lock:
                    if gateway != "gpu-2" or began_s > (rack.killed_at_s or 0) + DYING_S:
                        raise
                cut.append(error)

    def submit():
        while not stop.wait(1):
            with suppress(urllib.error.HTTPError, http.client.IncompleteRead):  # nobody leads, or its gateway died
                body = {"requests": [{"prompt": "Once", "raw": True, "max_tokens": 4}] * 2}
                batches.append(json.loads(post(f"{FRONT}{RUN_PATH}?queueRequest=true", body, rack.key))["result"])

    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(each) for each in (stream, stream, submit)]
        try:
            yield batches
        finally:
            stop.set()
        for each in running:
            each.result()
        say(f"of {next(counter)} streams, {len(cut)} died with the gateway, and the rest were right")


def tell(rack, database):
    rack.doomed_pid = rack.gateway_of_b()["pid"]
    eventually(lambda: rack.killed_at_s, "a stream through b's gateway")
    say("b's gateway is killed in the middle of a stream")
    eventually(lambda: (new := rack.gateway_of_b())["state"] == "ready" and new["pid"] != rack.doomed_pid, "another")

    rack.stoker("a", "promote", "d", "--yes")
    rack.hosts["d"].cut_off()
    say("d, the lead, is cut off")
    rack.wait_for_lead("abc")
    say("another leads")
    assert not rack.acts_behind_partition("d")
    rack.hosts["d"].reconnect()
    rack.wait_until_ready("abcd")
    assert len(rack.acting("abcd")) == 1

    database.restart()
    say("the database has restarted")
    rack.wait_for_lead("abcd")

    def c_leads():
        subprocess.run(rack.command("a", "promote", "c", "--yes"), env=rack.environment("a"), capture_output=True)
        return rack.acting("c")

    eventually(c_leads, "a hand-over")
    rack.hosts["c"].lose()
    say("c, the lead, is lost")
    rack.wait_for_lead("abd")
    say("another leads")
    rack.edit(lambda text: "[[nodes]]".join(each for each in text.split("[[nodes]]") if 'id = "c"' not in each))
    rack.stoker("a", "apply", "--yes")
    say("c is removed")

    before = {each["pid"] for each in rack.status()["workers"]}
    rack.stoker("a", "upgrade", "--yes")
    assert before.isdisjoint(each["pid"] for each in rack.status()["workers"])
    say("upgraded")


def main(folder, model, answers):
    make_bridge()
    rack = Rack(Path(folder))
    with Postgres(OWN_ADDRESS, password=PASSWORD) as database:
        rack.set_up(model, database.new_database())
        rack.start_load_balancer()
        say("set up")
        with traffic(rack, json.loads(answers)) as batches:
            tell(rack, database)

        def results_of(batch):
            with suppress(urllib.error.HTTPError):
                polled = post(FRONT + RUN_PATH, {"request_id": batch["request_id"]}, rack.key)
                return json.loads(polled)["result"].get("responses")

        for batch in batches:
            results = eventually(lambda batch=batch: results_of(batch), f"the batch {batch}")
            assert [each["success"] for each in results] == [True, True]
        say(f"all {len(batches)} batches are done")
        workers = rack.status()["workers"]
        assert len(batches) > 5 and {each["transport"].split()[0] for each in workers} == {"mooncake"}
        rack.check_no_secret_gets_out()
        say("no secret got out")


if __name__ == "__main__":
    main(*sys.argv[1:])
