"""An image's file: out of its data URL, or from a host that the operator allows."""

import asyncio
import binascii
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from stoker_gateway.backend import ImageUrl, RequestError
from stoker_gateway.images.errors import refusal

MAX_FILE_BYTES = 20 * 2**20
MAX_FETCHED_BYTES = 64 * 2**20  # for one request
FETCH_S = 10.0  # for all of a request's images
MAX_REDIRECTS = 3
_MAX_URL_CHARACTERS = 8192
_MAX_MEDIA_TYPE_CHARACTERS = 256
_CONNECTIONS = 4
_REDIRECTS = (301, 302, 303, 307, 308)


def is_inline(image: ImageUrl) -> bool:
    return image.url[:5].lower() == "data:"


def inline_file(image: ImageUrl) -> bytes:
    """The media type is passed over: clients often get it wrong, and the file itself says what it is."""
    comma = image.url.find(",", 0, _MAX_MEDIA_TYPE_CHARACTERS)
    if comma < 0 or not image.url[:comma].lower().endswith(";base64"):
        raise refusal(image.param, "invalid_image", "is not a data URL of the form data:image/png;base64,DATA")
    try:
        digits = image.url[comma + 1 :].encode("ascii")
        digits = (unquote_to_bytes(digits) if b"%" in digits else digits).translate(None, b" \t\r\n")
        file = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise refusal(image.param, "invalid_image", "is not valid base64") from None
    if len(file) > MAX_FILE_BYTES:
        raise _too_large(image)
    return file


def _too_large(image: ImageUrl) -> RequestError:
    return refusal(image.param, "image_too_large", f"is over the limit of {MAX_FILE_BYTES:,} bytes")


def is_allowed(url: URL, hosts: Sequence[str]) -> bool:
    """A host is `name` or `*.domain`, on its scheme's own port; or either with `:port`. IPv6 goes in brackets."""
    if url.scheme not in ("http", "https") or not url.raw_host or url.raw_user or url.raw_password:
        return False
    name = f"[{url.raw_host}]" if ":" in url.raw_host else url.raw_host.lower()
    spellings = [f"{name}:{url.port}", *([name] if url.is_default_port() else [])]
    return any(
        spelling.endswith(host[1:]) if host.startswith("*.") else spelling == host
        for host in map(str.lower, hosts)
        for spelling in spellings
    )


class Fetcher:
    """For one request. Its session is its own, so that no token or cookie of anyone else's goes along."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._room_bytes = MAX_FETCHED_BYTES

    async def fetch(self, images: Sequence[ImageUrl]) -> dict[str, bytes]:
        """The files, by URL."""
        wanted = {image.url: (image, self._checked(image, image.url)) for image in reversed(images)}
        if not wanted:
            return {}
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept": "image/*", "Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as session:
            try:
                async with asyncio.TaskGroup() as tasks:
                    files = {key: tasks.create_task(self._fetch(session, *each)) for key, each in wanted.items()}
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return {key: file.result() for key, file in files.items()}

    def _checked(self, image: ImageUrl, text: str, redirected_from: URL | None = None) -> URL:
        if not self._hosts:
            raise refusal(image.param, "image_url_not_allowed", "must be a data URL: this gateway fetches from no host")
        try:
            url = redirected_from.join(URL(text)) if redirected_from else URL(text[:_MAX_URL_CHARACTERS])
            if len(text) <= _MAX_URL_CHARACTERS and is_allowed(url, self._hosts):
                return url
        except (ValueError, IndexError):
            pass
        verb = "redirects to a URL that is" if redirected_from else "is"
        raise refusal(image.param, "image_url_not_allowed", f"{verb} not on a host in this gateway's `image_hosts`")

    async def _fetch(self, session: aiohttp.ClientSession, image: ImageUrl, url: URL) -> bytes:
        cause = f"it redirects more than {MAX_REDIRECTS} times"
        try:
            async with asyncio.timeout(FETCH_S):
                for _ in range(1 + MAX_REDIRECTS):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status == 200:
                            return await self._read(image, response)
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            cause = f"its host answered with status {response.status}"
                            break
                        url = self._checked(image, response.headers["Location"], url)
        except TimeoutError:
            cause = f"it took more than {FETCH_S:g} s"
        except aiohttp.ClientSSLError:
            cause = "its host's TLS certificate or handshake was refused"
        except (aiohttp.ClientConnectorError, ValueError):
            cause = "its host cannot be reached"
        except (aiohttp.ClientError, OSError):
            cause = "its host's answer was cut short, or is not HTTP"
        raise refusal(image.param, "image_fetch_failed", f"cannot be fetched: {cause}")

    async def _read(self, image: ImageUrl, response: aiohttp.ClientResponse) -> bytes:
        if (response.content_length or 0) > MAX_FILE_BYTES:
            raise _too_large(image)
        file = bytearray()
        async for piece in response.content.iter_any():
            file += piece
            self._room_bytes -= len(piece)
            if len(file) > MAX_FILE_BYTES:
                raise _too_large(image)
            if self._room_bytes < 0:
                cause = f"takes this request past the {MAX_FETCHED_BYTES:,} bytes that are fetched for one"
                raise refusal(image.param, "image_too_large", cause)
        return bytes(file)
