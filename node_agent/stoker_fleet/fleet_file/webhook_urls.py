"""A webhook's URL may be its password, so nothing here repeats more of one than its host."""

import re
from urllib.parse import urlsplit

from stoker_fleet.config import QueueEntry, WebhookEntry

PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_PAGERDUTY_KEY = re.compile(r"[A-Za-z0-9]{32}")
_SIGNING_KEY = re.compile(r"whsec_[A-Za-z0-9+/]{20,}=*")
_MIN_QUEUE_BYTES = 2**20


def check_url(url: str) -> None:
    """Raises `ValueError`."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("it is not one URL of the form https://HOST/PATH, in ASCII and without spaces")


def masked(url: str) -> str:
    """Of one that `check_url` has passed."""
    parts = urlsplit(url)
    more = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{'/***' if more else ''}"


def webhook_name(number: int, entry: WebhookEntry) -> str:
    """`number` is its place in the fleet file, from 1."""
    return f"webhook {number} ({entry.format})"


def check_webhook(entry: WebhookEntry) -> None:
    """Raises `ValueError`. Its files are not read: a console's host need not have them."""
    if entry.url and entry.url_file:
        raise ValueError("give url or url_file, not both")
    if entry.format != "pagerduty" and not (entry.url or entry.url_file):
        raise ValueError("it needs url, or url_file if the URL is a secret")
    if entry.format == "pagerduty" and not entry.key_file:
        raise ValueError("it needs key_file, a file that holds PagerDuty's routing key")
    if entry.format == "slack" and entry.key_file:
        raise ValueError("Slack takes no key_file: its URL is the secret, so put that in url_file")
    if "://" in (entry.url_file or ""):
        raise ValueError("url_file is the path of a file that holds the URL; a URL itself goes in url")
    if _PAGERDUTY_KEY.fullmatch(entry.key_file or ""):
        raise ValueError("key_file is the path of a file that holds the key, not the key itself")
    if entry.url:
        try:
            check_url(entry.url)
        except ValueError as error:
            raise ValueError(f"url: {error}") from None


def check_queue(entry: QueueEntry) -> None:
    """Raises `ValueError`. Its key file is not read."""
    if entry.max_size is not None and entry.max_size < _MIN_QUEUE_BYTES:
        raise ValueError("queue.max_size must be at least 1MiB")
    if bool(entry.webhook_url) != bool(entry.webhook_key_file):
        raise ValueError("queue: give both webhook_url and webhook_key_file, since every event is signed")
    if _SIGNING_KEY.fullmatch(entry.webhook_key_file or ""):
        raise ValueError("queue.webhook_key_file is the path of a file that holds the key, not the key itself")
    if entry.webhook_url:
        try:
            check_url(entry.webhook_url)
        except ValueError as error:
            raise ValueError(f"queue.webhook_url: {error}") from None
