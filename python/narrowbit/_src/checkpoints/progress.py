"""The progress bar of loading and saving."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.progress
from rich.console import Console

Item = TypeVar("Item")


def tracked(items: Iterable[Item], title: str, is_wanted: bool) -> Iterator[Item]:
    """Yields the items. A bar shows on a terminal or in a notebook, and never in a log."""
    console = Console(stderr=True)
    is_shown = is_wanted and (console.is_terminal or console.is_jupyter)
    yield from rich.progress.track(items, title, console=console) if is_shown else items
