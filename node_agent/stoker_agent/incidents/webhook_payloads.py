"""What each kind of webhook is sent."""

import hashlib
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from stoker_fleet.incident import Incident, IncidentKind, Remedy, Severity
from stoker_fleet.incident_text import SIMULATED_NOTICE, event_text, incident_record, kind_name, remedy_text, utc_time

PLAIN_VERSION = 1
_SLACK_HEADER_CHARS = 150
_SLACK_SECTION_CHARS = 1500  # Slack takes 3,000 in one, but refuses a message of about 13,000 in all
_PAGERDUTY_SUMMARY_CHARS = 1024
_PAGERDUTY_NAME_CHARS = 255
_LONGEST_TEXT_CHARS = 2000
_MOST_ITEMS = 12  # with the above, a page stays far below PagerDuty's 512 KB
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})

Json = dict[str, Any]


@dataclass(frozen=True)
class Page:
    incident: Incident
    fleet: str
    simulated: bool
    is_test: bool = False

    @property
    def resolves(self) -> bool:
        return self.incident.closed_at is not None

    @property
    def key(self) -> str:
        """The same for an incident's opening and its end, and for no other fleet's."""
        digest = hashlib.sha256(self.fleet.encode(errors="replace")).hexdigest()[:8]
        return _cut(f"stoker-{digest}-{self.incident.id}", _PAGERDUTY_NAME_CHARS)

    @property
    def state(self) -> str:
        state = "TEST" if self.is_test else self.incident.severity.upper()
        if self.resolves:
            state = "MERGED" if self.incident.joined else "RESOLVED"
        return f"SIMULATED {state}" if self.simulated else state

    @property
    def title(self) -> str:
        return " ".join(f"[{self.state}] {_cut(self.fleet, 80)}: {self.incident.summary}".split())


def sample_page(fleet: str, simulated: bool) -> Page:
    """It is critical, so that it takes the path that would wake someone."""
    now, remedy = time.time(), Remedy("Nothing needs doing.")
    summary, cause = "This is a test page. Nothing is wrong.", "An operator asked for a test."
    incident = Incident(
        f"test-{now * 1000:.0f}", IncidentKind.LOST_NODE, Severity.CRITICAL, None, summary, now, cause, remedy
    )
    return Page(incident, fleet, simulated, is_test=True)


def plain_payload(page: Page) -> Json:
    incident = _bounded(incident_record(page.incident)) | {"kind": _kind(page)}
    event = "test" if page.is_test else "resolve" if page.resolves else "open"
    header = {"version": PLAIN_VERSION, "event": event, "key": page.key, "fleet": _cut(page.fleet)}
    return header | {"simulated": page.simulated, "text": _cut(page.title), "incident": incident}


def pagerduty_payload(page: Page, routing_key: str) -> Json:
    """Events API v2."""
    event = {
        "routing_key": routing_key,
        "event_action": "resolve" if page.resolves else "trigger",
        "dedup_key": page.key,
    }
    if page.resolves:
        return event
    incident = page.incident
    details = {
        "simulated": SIMULATED_NOTICE if page.simulated else None,
        "impact": incident.impact,
        "likely cause": incident.cause,
        "remedy": remedy_text(incident.remedy),
        "evidence": incident.evidence,
        "changed just before": _changes(incident),
        "workers": ", ".join(incident.workers),
        "details": _show_command(page),
    }
    payload = {
        "summary": _cut(page.title, _PAGERDUTY_SUMMARY_CHARS),
        "source": _cut(incident.subject or page.fleet, _PAGERDUTY_NAME_CHARS),
        "severity": incident.severity.value,
        "timestamp": datetime.fromtimestamp(incident.opened_at, UTC).isoformat(timespec="seconds"),
        "group": _cut(page.fleet, _PAGERDUTY_NAME_CHARS),
        "class": _kind(page),
        "custom_details": _bounded({name: detail for name, detail in details.items() if detail}),
    }
    return event | {"client": "Stoker", "payload": payload}


def slack_payload(page: Page) -> Json:
    """Blocks hold plain text, which Slack never reads as markup or mentions. `text`, for notifications, is escaped."""
    incident = page.incident
    sections = [incident.summary]
    if incident.closed_at is not None:
        sections.append(f"Open from {utc_time(incident.opened_at)} to {utc_time(incident.closed_at)}.")
        sections += [f"It is not over: it goes on as part of {incident.joined}."] if incident.joined else []
    else:
        command = f"\n$ {incident.remedy.command}" if incident.remedy.command else ""
        sections += [f"Impact: {incident.impact}"] if incident.impact else []
        sections += [f"Likely cause: {incident.cause}", f"Fix: {_cut(incident.remedy.text, 1000)}{command}"]
        for label, items in (("Evidence", incident.evidence), ("Changed just before", _changes(incident))):
            sections += ["\n".join([f"{label}:", *(f"• {item}" for item in items[:_MOST_ITEMS])])] if items else []
    what = "page" if page.is_test else kind_name(incident.kind)
    footer = " · ".join(filter(None, (SIMULATED_NOTICE if page.simulated else None, _show_command(page))))
    blocks = [
        {"type": "header", "text": _slack_text(f"{page.state}: {what} in {page.fleet}", _SLACK_HEADER_CHARS)},
        *({"type": "section", "text": _slack_text(each, _SLACK_SECTION_CHARS)} for each in sections if each.strip()),
        *([{"type": "context", "elements": [_slack_text(footer, _SLACK_SECTION_CHARS)]}] if footer else []),
    ]
    return {"text": _escaped(page.title, _SLACK_SECTION_CHARS), "mrkdwn": False, "blocks": blocks}


def _kind(page: Page) -> str:
    return "test" if page.is_test else page.incident.kind.value


def _show_command(page: Page) -> str | None:
    return None if page.is_test else f"stoker incidents show {page.incident.id}"


def _changes(incident: Incident) -> list[str]:
    return [f"{utc_time(event.at)} {event_text(event)}" for event in incident.changed_before[-_MOST_ITEMS:]]


def _slack_text(content: str, most_chars: int) -> Json:
    return {"type": "plain_text", "text": _escaped(content, most_chars), "emoji": False}


def _escaped(content: str, most_chars: int) -> str:
    """It is never cut inside an escape."""
    escaped = _cut(content, most_chars).translate(_SLACK_ESCAPES)
    if len(escaped) <= most_chars:
        return escaped
    kept = escaped[: most_chars - 1]
    return (kept[: kept.rfind("&")] if kept.rfind("&") > kept.rfind(";") else kept) + "…"


def _cut(content: str, most_chars: int = _LONGEST_TEXT_CHARS) -> str:
    """A lone surrogate, as from a file's name, cannot be sent."""
    content = content if len(content) <= most_chars else content[: most_chars - 1] + "…"
    return content.encode(errors="replace").decode()


def _bounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_bounded(item) for item in value[:_MOST_ITEMS]]
    return _cut(value) if isinstance(value, str) else value
