"""The error that users are meant to read."""


class InputError(ValueError):
    """A fault in the user's data, settings or files. The message names the cause and the fix."""


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse a stored file whose format this release cannot read."""
    if found != supported:
        raise InputError(
            f"{what} has format version {found}, and this layermix reads version {supported}. "
            "Upgrade layermix."
        )
