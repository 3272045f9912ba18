"""Glob patterns as deepagents defines them, matched one folder at a time so that a search can leave folders out."""

from __future__ import annotations

import errno
import fnmatch
import re
from functools import lru_cache

from .tree import failure, split

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    Segments = tuple[str, ...]

MAX_LENGTH = 1024
MAX_ALTERNATIVES = 256

_VISIBLE_FOLDERS = "**"
_ALL_FOLDERS = "/"  # No real segment can be this.
_INNERMOST_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Pattern:
    """What a pattern still asks of the paths inside one folder."""

    def __init__(self, alternatives: Iterable[Segments]) -> None:
        self._alternatives = set()
        for segments in alternatives:
            self._alternatives.add(segments)
            while len(segments) > 1 and segments[0] in (_VISIBLE_FOLDERS, _ALL_FOLDERS):
                segments = segments[1:]
                self._alternatives.add(segments)
        self._names = [_matcher(segments[0]) for segments in self._alternatives if len(segments) == 1]

    @classmethod
    def parse(cls, text: str | None) -> Pattern:
        """A pattern without `/` names a file at any depth; any other is relative to the root of the search."""
        if not text:
            return cls([(_ALL_FOLDERS,)])
        if len(text) > MAX_LENGTH:
            raise failure(errno.EINVAL, f"The pattern is longer than {MAX_LENGTH} characters")
        if ".." in text.split("/"):
            raise failure(errno.EINVAL, "A pattern cannot hold '..'; give the folder as the path instead")
        start = () if "/" in text else (_ALL_FOLDERS,)
        return cls((*start, *split(choice)) for choice in _expand_braces(text) if split(choice))

    def __bool__(self) -> bool:
        return bool(self._alternatives)

    def matches(self, file: str) -> bool:
        return any(matches(file) for matches in self._names)

    def inside(self, folder: str) -> Pattern:
        remaining = (
            segments if segments[0] in (_VISIBLE_FOLDERS, _ALL_FOLDERS) else segments[1:]
            for segments in self._alternatives
            if _matcher(segments[0])(folder)
        )
        return Pattern(filter(None, remaining))


@lru_cache(maxsize=1024)
def _matcher(segment: str) -> Callable[[str], object]:
    if segment == _ALL_FOLDERS:
        return bool
    plain = re.sub(r"\\(.)", r"[\1]", segment.replace("[^", "[!"))
    return re.compile(("" if segment.startswith(".") else r"(?!\.)") + fnmatch.translate(plain)).match


def _expand_braces(text: str) -> set[str]:
    done: set[str] = set()
    pending = {text}
    while pending:
        if len(done) + len(pending) > MAX_ALTERNATIVES:
            raise failure(errno.EINVAL, f"The pattern's braces give more than {MAX_ALTERNATIVES} alternatives")
        expanding, pending = pending, set()
        for choice in expanding:
            braces = _INNERMOST_BRACES.search(choice)
            if braces:
                pending.update(
                    choice[: braces.start()] + part + choice[braces.end() :] for part in braces[1].split(",")
                )
            else:
                done.add(choice)
    return done
