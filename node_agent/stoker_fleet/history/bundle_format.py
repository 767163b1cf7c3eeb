"""What a bundle holds. It is a zip file, so any tool can look inside."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.timeline import Time

FORMAT = "stoker-bundle"
BUNDLE_VERSION = 1
MANIFEST, TIMELINE, TRAFFIC, REPORT = "manifest.json", "timeline.json", "traffic.json", "timeline.md"
MAX_FRAMES = 4000
MAX_FRAMES_BYTES = 256 * 2**20  # as they are packed
MAX_PART_BYTES = 256 * 2**20  # of the timeline, and of the traffic
MAX_FILE_BYTES = 512 * 2**20


class Label(Struct, frozen=True):
    """The part of the manifest that no later version may change."""

    format: str
    version: int


class Manifest(Label, frozen=True):
    fleet: str
    since: Time
    until: Time
    opens_at: Time
    frames: Annotated[
        list[tuple[Time, int]], Meta(min_length=1, max_length=MAX_FRAMES)
    ]  # when, and after how many gaps


def frame_names(index: int) -> tuple[str, str]:
    """Of a frame and of its caches, each JSON in zlib's format."""
    return f"frames/{index}.frame", f"frames/{index}.caches"
