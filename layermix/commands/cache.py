"""List or remove cached activations."""

import shutil

from layermix.commands.options import new_parser, parse
from layermix.core.errors import InputError
from layermix.core.files import format_bytes
from layermix.datamodules.cache import cache_root, list_entries


def main(args: list[str]) -> None:
    parser = new_parser("cache", __doc__)
    parser.usage = "%(prog)s list | remove NAME... | remove --all"
    parser.add_argument("action", choices=["list", "remove"])
    parser.add_argument("names", nargs="*", default=[], help="Ids or models, as `list` shows them.")
    parser.add_argument("--all", action="store_true", help="Remove every entry.")
    parser.add_argument("--cache_dir", type=str | None, help="As in `train`.")
    _, options = parse(parser, args)
    root = cache_root(options.cache_dir)
    entries = list_entries(root)

    if options.action == "list":
        print(f"{'ID':16}  {'ROWS':>8}  {'SIZE':>9}  {'DTYPE':8}  MODEL")
        for entry in entries:
            size = format_bytes(entry.size)
            print(f"{entry.folder.name}  {entry.rows:8}  {size:>9}  {entry.dtype:8}  {entry.model}")
        print(f"{format_bytes(sum(entry.size for entry in entries))} in {root}")
        return

    if bool(options.names) == options.all:
        raise InputError("Name the entries to remove by id or model, or pass --all.")
    known = {name for entry in entries for name in (entry.folder.name, entry.model)}
    if unknown := set(options.names) - known:
        raise InputError(f"{root} has no entry {unknown.pop()!r}. See `layermix cache list`.")
    for entry in entries:
        if options.all or {entry.folder.name, entry.model} & set(options.names):
            shutil.rmtree(entry.folder)
            print(f"Removed {entry.folder.name} ({entry.model}, {format_bytes(entry.size)})")
