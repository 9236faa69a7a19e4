"""Parsing options with jsonargparse."""

from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from layermix.datamodules.errors import InputError


def new_parser(command: str, description: str | None) -> ArgumentParser:
    return ArgumentParser(
        prog=f"layermix {command}",
        usage="%(prog)s [OPTIONS]",
        description=description,
        exit_on_error=False,
    )


def parse(parser: ArgumentParser, args: list[str]) -> tuple[Namespace, Any]:
    """The options as given, and the same with their classes instantiated."""
    try:
        given = parser.parse_args(args)
        return given, parser.instantiate(given)
    except (ArgumentError, ValueError, TypeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):
            cause = cause.__cause__ or cause.__context__
        raise cause or InputError(f"{error}\n`{parser.prog} --help` lists the options.") from None
