"""The errors that users are meant to read."""

from collections.abc import Iterator


class InputError(ValueError):
    """A fault in the user's data, settings or files. The message names the cause and the fix."""


class NotApplicable(InputError):
    """A method needs something that this data or model does not have."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then each error that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def check_version(found: object, supported: int, what: str) -> None:
    """Refuse a stored file of a later format. Every earlier one can be read."""
    if found not in range(1, supported + 1):
        raise InputError(
            f"{what} has format version {found}, and this layermix reads up to {supported}. "
            "Upgrade layermix."
        )
