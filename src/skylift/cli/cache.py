"""`skylift cache`."""

import argparse
import math
import time
from pathlib import Path

from skylift.cli.flags import Command
from skylift.console import printable, say, warn
from skylift.errors import SkyliftError
from skylift.files import cache_root
from skylift.tools.cache_entries import Entry, entries, to_prune

_DEFAULT_DAYS = 30


def main(arguments: list[str], summary: str) -> None:
    parser = Command("cache", summary)
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "prune"), default="list", help="Default: list.")
    add("--data.cache", dest="folder", metavar="DIR", help="Default: $SKYLIFT_CACHE, else ~/.cache/skylift.")
    add = parser.add_argument_group("prune").add_argument
    age = f"Remove what was last used longer ago; 0 removes all. Default: {_DEFAULT_DAYS}, unless --max-size is given."
    add("--older-than", type=_amount, metavar="DAYS", help=age)
    add("--max-size", type=_amount, metavar="GB", help="Remove the least recently used until the rest fits in this.")
    add("--models", action="store_true", help="Also remove converted models, which an adapter may have as its base.")
    add("--dry-run", action="store_true", help="List what would be removed, and remove nothing.")
    parsed = parser.parse_args(arguments)
    cache = cache_root(parsed.folder)
    if parsed.folder and not cache.is_dir():
        raise SkyliftError(f"--data.cache: the folder {parsed.folder} does not exist. Check the path.")
    if parsed.action == "prune":
        return _prune(cache, parsed)
    if parsed.older_than is not None or parsed.max_size is not None or parsed.models or parsed.dry_run:
        raise SkyliftError("--older-than, --max-size, --models and --dry-run are for `skylift cache prune`.")
    _show(found := entries(cache), cache)
    print(printable(f"{cache} holds {_total(found)}."))


def _prune(cache: Path, parsed: argparse.Namespace) -> None:
    days = _DEFAULT_DAYS if parsed.older_than is None and parsed.max_size is None else parsed.older_than
    found = entries(cache)
    spared = [entry for entry in found if entry.kind == "model" and not parsed.models]
    doomed = to_prune(
        [entry for entry in found if parsed.models or entry.kind != "model"],
        None if days is None else time.time() - days * 86400,
        None if parsed.max_size is None else parsed.max_size * 1e9,
    )
    removed = []
    for entry in doomed:
        if parsed.dry_run or entry.remove():
            removed.append(entry)
        else:
            warn(f"{entry.path} stays: another process is writing it.")
    _show(removed, cache)
    print(printable(f"{'Would remove' if parsed.dry_run else 'Removed'} {_total(removed)} from {cache}."))
    if spared:
        say(f"Converted models are left alone without --models: {_total(spared)}.")


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of at least 0, not {text!r}")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _total(found: list[Entry]) -> str:
    return f"{len(found):,} {'entry' if len(found) == 1 else 'entries'}, {_size(sum(x.size for x in found))}"


def _show(found: list[Entry], cache: Path) -> None:
    if found:
        print(f"{'last used':10}  {'size':>10}  {'kind':8}  entry")
    for x in found:
        day = time.strftime("%Y-%m-%d", time.localtime(x.used))
        print(printable(f"{day}  {_size(x.size):>10}  {x.kind:8}  {x.path.relative_to(cache)}  {x.holds}".rstrip()))
