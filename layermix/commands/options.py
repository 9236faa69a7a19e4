"""Parsing options with jsonargparse."""

from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace

from layermix.core.errors import InputError, causes


def new_parser(command: str, description: str | None) -> ArgumentParser:
    return ArgumentParser(
        prog=f"layermix {command}",
        usage="%(prog)s [OPTIONS]",
        description=description,
        exit_on_error=False,
    )


def parse(parser: ArgumentParser, args: list[str] | dict[str, Any]) -> tuple[Namespace, Any]:
    """The options as given, and the same with their classes instantiated."""
    try:
        given = parser.parse_args(args) if isinstance(args, list) else parser.parse_object(args)
        return given, parser.instantiate(given)
    except (ArgumentError, ValueError, TypeError) as error:
        ours = next((cause for cause in causes(error) if isinstance(cause, InputError)), None)
        raise ours or InputError(f"{error}\n`{parser.prog} --help` lists the options.") from None
