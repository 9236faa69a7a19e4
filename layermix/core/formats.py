"""The version of what layermix stores, and the way up from earlier ones."""

from typing import Any

from layermix.core.errors import check_version

FORMAT_VERSION = 2


def migrated(description: dict[str, Any], source: object) -> dict[str, Any]:
    """A probe's description, from a checkpoint or a detector of any released format, as of now."""
    check_version(description["format_version"], FORMAT_VERSION, str(source))
    if description["format_version"] == FORMAT_VERSION:
        return description
    # Layout 1 keeps its text as it was tokenised then, so that its scores do not move.
    origin = description["origin"] and description["origin"] | {"layout": 1}
    added = {"format_version": FORMAT_VERSION, "origin": origin, "depth": None, "trained_on": None}
    if "members" in description:
        added["members"] = [migrated(member, source) for member in description["members"]]
    return description | added
