"""The files that a build may have read, so that a warm program is not run once one has changed.

No driver tells which they were. So this notes every place where each header could be found, whether or not
a file is there and whether or not the directive is in force. It compares contents, never times.
"""

import hashlib
import os
import re
import shlex
import stat
from collections.abc import Sequence
from pathlib import Path

from edgesched._spec import limits

_MAX_PLACES = 4096
_MAX_BYTES = 64 * limits.MIB
_LINE_SPLICE = re.compile(rb"(?:\\|\?\?/)[ \t]*(?:\r\n?|\n)")
_STRING_OR_COMMENT = re.compile(
    rb"""("(?:\\.|[^"\\\r\n])*"?|'(?:\\.|[^'\\\r\n])*'?)|//[^\r\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL
)
_DIRECTIVE = re.compile(
    rb"(?:(?:#|%:|\?\?=)[ \t]*(?:include(?:_next)?|import|embed)\b|__has_include(?:_next)?[ \t]*\()"
    rb"""[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w+))?"""
)
_DEFINITION = re.compile(rb"\bdefine[ \t]+(\w+)([^\r\n]*)")
# Bare, in an option whose quotes were taken off.
_FILE_NAME = re.compile(r"""\s*(?:"([^"]+)"|<([^>]+)>|([\w/-]*\.[\w./-]+))\s*""")
_OPTION = re.compile(r"--?(?:(include|imacros)|(D)|I|isystem|iquote|idirafter)=?(.*)")


class Headers:
    def __init__(self, source: str, options: Sequence[str]) -> None:
        self.are_known = True  # not if a name is computed, or they are too many to compare for each task
        self._contents: dict[str, bytes | None] = {}
        self._macros: dict[str, set[str]] = {}  # every definition of each
        self._by_macro: set[tuple[str, str]] = set()  # each that is included, and from which folder
        self._source = source.encode(errors="replace")
        folders, forced = self._read_options(options)
        wanted = [(name, ".") for name in forced] + self._named_in(self._source, ".")
        seen, searched, room_bytes = set(), set[tuple[str, str]](), _MAX_BYTES
        while self.are_known and (wanted := wanted or list(self._named_by_macros() - searched)):
            name, home = wanted.pop()
            searched.add((name, home))
            for path in {str(Path(folder, name)) for folder in (home, ".", *folders)} - self._contents.keys():
                content = self._contents[path] = _read(path)
                # Resolved, so that a header which names itself as `../d/a.h` leads nowhere new.
                if content and (key := (Path(path).parent.resolve(), Path(path).name)) not in seen:
                    seen.add(key)
                    room_bytes -= len(content)
                    wanted += self._named_in(content, str(Path(path).parent))
            self.are_known &= len(self._contents) <= _MAX_PLACES and room_bytes > 0
        self.are_known &= all(macro in self._macros for macro, _ in self._by_macro)

    def have_changed(self) -> bool:
        return not self.are_known or any(_read(path) != content for path, content in self._contents.items())

    def digest(self) -> str | None:
        """None if the source names no header."""
        found = sorted((path, content) for path, content in self._contents.items() if content is not None)
        return hashlib.sha256(repr(found).encode()).hexdigest()[:32] if self._contents else None

    def with_source(self) -> bytes:
        return b"\n".join([self._source, *filter(None, self._contents.values())])

    def _named_in(self, text: bytes, home: str) -> list[tuple[str, str]]:
        code = _STRING_OR_COMMENT.sub(lambda found: found[1] or b" ", _LINE_SPLICE.sub(b"", text))
        for macro, body in _DEFINITION.findall(code):
            self._macros.setdefault(macro.decode(), set()).add(os.fsdecode(body))
        named = []
        for quoted, bracketed, macro in _DIRECTIVE.findall(code):
            if name := quoted or bracketed:
                named.append((os.fsdecode(name), home))
            else:
                self._by_macro.add((macro.decode(), home))
        return named

    def _named_by_macros(self) -> set[tuple[str, str]]:
        named = set()
        for macro, home in self._by_macro:
            for body in self._macros.get(macro, ()):
                if found := _FILE_NAME.fullmatch(body):
                    named.add((found[1] or found[2] or found[3], home))
                else:
                    self.are_known = False
        return named

    def _read_options(self, options: Sequence[str]) -> tuple[list[str], list[str]]:
        """The folders to search, and the files that are included with no directive."""
        text, folders, forced = " ".join(options), list[str](), list[str]()
        try:
            words = iter(shlex.split(text))
        except ValueError:  # an odd quote, which is for the driver to judge
            words = iter(text.split())
        for word in words:
            if option := _OPTION.fullmatch(word):
                given = option[3] or next(words, "")
                if option[2]:
                    macro, _, body = given.partition("=")
                    self._macros.setdefault(macro, set()).add(body)
                else:
                    (forced if option[1] else folders).append(given)
        return folders, forced


def _read(path: str) -> bytes | None:
    try:
        found = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(found.st_mode):
            return None
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(min(found.st_size, _MAX_BYTES))
    except (OSError, ValueError):
        return None
