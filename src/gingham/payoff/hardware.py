"""The cards and processors of `data/`, found by names as people type them."""

from __future__ import annotations

import difflib
import re
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

SYSTEMS = {"linux": "Linux", "windows": "Windows", "macos": "macOS"}
LONGEST_NAME = 200

# Each row's name begins with its maker, who may also be told by these.
_MAKERS = {
    "NVIDIA": "nvidia|geforce|tesla",
    "AMD": "amd|radeon",
    "Intel": "intel",
    "Apple": "apple",
}
# Words that people add or leave out without meaning another product.
_FILLER = re.compile(
    r"\((r|tm)\)|[®™]|@.*|with radeon.*|\b\d+th gen\b|\b\d+-core\b"
    rf"|{'|'.join(_MAKERS.values())}|\b(aws|core|graphics|gpu|cpu|processor)\b"
)
# Words that make it another product.
_VARIANTS = {"ti", "super", "xt", "xtx", "mobile", "laptop", "pro", "max", *"ghkmux"}


class PayoffError(ValueError):
    """The question cannot be answered as it was put."""


@dataclass(frozen=True)
class Stack:
    """A vendor's software stack, such as CUDA, with the systems that it runs on."""

    name: str
    systems: Sequence[str]
    caveat: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Hardware:
    """A row of a table in `data/`. The head of each table explains the fields."""

    name: str
    aliases: Sequence[str] = ()
    bandwidth: float
    source: str | None = None
    assumed: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Card(Hardware):
    units: int
    gflops: float
    gflops64: float
    tf32: float = 0
    matrix: float = 1
    unit: str | None = None
    memory: float
    link: float | None = None
    stack: Stack | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Processor(Hardware):
    cores: float
    ghz: float
    width: int

    @property
    def gflops(self) -> float:
        return self.cores * self.ghz * self.width

    @property
    def gflops64(self) -> float:
        return self.gflops / 2


H = TypeVar("H", bound=Hardware)


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("data", f"{name}.toml").read_text("utf-8"))


@cache
def cards() -> list[Card]:
    stacks = {key: Stack(**entry) for key, entry in _read("stacks").items()}
    rows = _read("cards")["cards"]
    return [Card(**row | {"stack": row.get("stack") and stacks[row["stack"]]}) for row in rows]


@cache
def processors() -> list[Processor]:
    return [Processor(**row) for row in _read("processors")["processors"]]


def this_system() -> str:
    return {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")


def find(name: str, table: Sequence[H]) -> H:
    """The one row that `name` means. A near miss is never taken: a 3060 Ti is not a 3060."""
    if len(name) > LONGEST_NAME:
        raise PayoffError(f"A product's name has at most {LONGEST_NAME} characters.")
    typed = _words(name)
    # A "GeForce 780M" is not the "Radeon 780M".
    makers = tuple(maker for maker, words in _MAKERS.items() if re.search(words, name.lower()))
    table = [row for row in table if row.name.startswith(makers or "")]
    spellings = [(_words(text), row) for row in table for text in _names(row)]
    exact = [row for words, row in spellings if "".join(words) == "".join(typed)]
    partial = [(words, row) for words, row in spellings if _is_within(typed, words)]
    # "3060" is the card that "RTX 3060" names, but "RX 6700" is not the "RX 6700 XT".
    tails = [row for words, row in partial if words[-len(typed) :] == typed]
    plain = [row for words, row in partial if _VARIANTS.isdisjoint({*words} - {*typed})]
    has_model_number = any(len(word) > 2 and word.isdigit() for word in typed)
    for rows in (exact, tails, plain) if has_model_number else (exact,):
        if len(set(rows)) == 1:
            return rows[0]

    near = [row for _, row in partial]
    problem = "could be any of" if len(set(near)) > 1 else "is not in the table. The nearest:"
    if not near:
        joined = {"".join(words): row for words, row in spellings}
        near = [joined[x] for x in difflib.get_close_matches("".join(typed), joined, 5, 0.5)]
    names = ", ".join(row.name for row in dict.fromkeys(near))
    raise PayoffError(
        f"{name!r} {f'{problem} {names}' if near else 'is not in the table'}. "
        "`gingham payoff --list` shows them all."
    )


def _names(row: Hardware) -> list[str]:
    """Every name of a row, including those with a card's memory added, as shops write them."""
    names = [row.name, *row.aliases]
    if isinstance(row, Card) and row.link:
        names += [f"{x} {row.memory:g} GB" for x in names if not x.endswith("GB")]
    return names


def _words(name: str) -> list[str]:
    """Runs of letters or of digits, so that "rtx3060" and "RTX 3060" are the same."""
    return re.findall("[a-z]+|[0-9]+", _FILLER.sub(" ", name.lower()))


def _is_within(part: list[str], whole: list[str]) -> bool:
    """Whether `part` is a non-empty subsequence of `whole`."""
    rest = iter(whole)
    return bool(part) and all(word in rest for word in part)
