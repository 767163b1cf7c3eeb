"""A webhook's URL may be its password, so nothing here repeats more of one than its host."""

import re
from urllib.parse import urlsplit

from stoker_fleet.config import WebhookEntry

PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_PAGERDUTY_KEY = re.compile(r"[A-Za-z0-9]{32}")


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
