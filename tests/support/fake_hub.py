"""A model hub on loopback, with a CDN on a second port, that can misbehave. `huggingface_hub` can download from it."""

import asyncio
import hashlib
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web

from stoker_core.launch import serving
from stoker_core.network import listen

REPO = "acme/tiny"


def _is_large(name):
    return name.endswith(".safetensors")


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class FakeHub:
    def __init__(self):
        self.url = self.cdn_url = None
        self.commits = {}
        self.refs = {}
        self.token = None  # which it then demands
        self.status = None  # of every answer
        self.cut_after_bytes = None  # in each answer of the CDN
        self.stall_at_offset = None
        self.ignores_ranges = False
        self.flips_last_byte = False
        self.is_mirror = False  # which does not say what it is that it lacks
        self.requests = 0
        self.sent_bytes = 0  # of files
        self.offsets = []  # that the CDN was asked for
        self.cdn_saw_a_token = False

    def publish(self, folder, ref="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        commit = hashlib.sha1(b"".join(data for _, data in sorted(files.items()))).hexdigest()
        self.commits[commit], self.refs[ref], self.refs[commit] = files, commit, commit
        return commit

    def _commit(self, request):
        self.requests += 1
        if self.status:
            raise type("Refusal", (web.HTTPException,), {"status_code": self.status})()
        allowed = self.token is None or request.headers.get("Authorization") == f"Bearer {self.token}"
        if not allowed or request.match_info["repo"] != REPO:
            raise web.HTTPUnauthorized(headers={"X-Error-Code": "RepoNotFound"})
        if (commit := self.refs.get(request.match_info.get("revision", "main"))) is None:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return commit

    async def resolve(self, request):
        commit, name = self._commit(request), request.match_info["name"]
        headers = {"X-Repo-Commit": commit}
        if (data := self.commits[commit].get(name)) is None:
            raise web.HTTPNotFound(headers={} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"})
        if _is_large(name):
            headers |= {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": str(len(data))}
            raise web.HTTPFound(f"{self.cdn_url}/{commit}/{name}?signature=secret", headers=headers)
        if "cached" not in request.query:
            location = f"/{REPO}/resolve/{commit}/{name}?cached=1"
            raise web.HTTPTemporaryRedirect(location, headers=headers | {"X-Linked-Etag": f'"{_git_id(data)}"'})
        self.sent_bytes += len(data) if request.method == "GET" else 0
        return web.Response(body=data, headers=headers | {"ETag": f'W/"{_git_id(data)}"'})

    async def deliver(self, request):
        data = self.commits[request.match_info["commit"]][request.match_info["name"]]
        if self.flips_last_byte:
            data = data[:-1] + bytes([data[-1] ^ 1])
        self.cdn_saw_a_token |= "Authorization" in request.headers
        self.offsets.append(request.http_range.start or 0)
        offset = 0 if self.ignores_ranges else self.offsets[-1]
        headers = {"Content-Range": f"bytes {offset}-{len(data) - 1}/{len(data)}"} if offset else {}
        response = web.StreamResponse(status=206 if offset else 200, headers=headers)
        response.content_length = len(data) - offset
        await response.prepare(request)
        end = min(offset + (self.cut_after_bytes or len(data)), self.stall_at_offset or len(data))
        self.sent_bytes += end - offset
        await response.write(data[offset:end])
        if end == self.stall_at_offset:
            await asyncio.Event().wait()
        if end < len(data):
            await asyncio.sleep(0.05)  # or the client might hear of the cut before it has read what came first
            request.transport.close()
        return response


@asynccontextmanager
async def fake_hub():
    hub, site, cdn = FakeHub(), web.Application(), web.Application()
    repo = "{repo:[^/]+/[^/]+}"
    site.router.add_get(f"/{repo}/resolve/{{revision}}/{{name}}", hub.resolve)
    cdn.router.add_get("/{commit}/{name}", hub.deliver)
    async with AsyncExitStack() as stack:
        listeners = [stack.enter_context(listen("127.0.0.1")) for _ in range(2)]
        hub.url = f"http://127.0.0.1:{listeners[0].getsockname()[1]}"
        hub.cdn_url = f"http://127.0.0.1:{listeners[1].getsockname()[1]}"
        for app, listener in zip((site, cdn), listeners, strict=True):
            await stack.enter_async_context(serving(app, listener, grace_s=0.01))
        yield hub
