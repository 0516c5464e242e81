"""Tell from a call's bytes that it changes no file, which spares most calls the parsers. It mirrors `changes_by`."""

import re

from mitmcodex.protocol.items import Item

_NEEDED_BESIDE = {
    b"apply_patch applypatch patch rm unlink rmdir tee sponge touch truncate dd mv cp ln rsync": b"",
    b"install": rb"(?<!npm)(?<!pip)(?<!pip3)(?<!yarn)(?<!apt-get)(?<!playwright) install ",
    b"sed gsed perl": rb" (?:-\d*[0-9a-zA-Z]{0,4}i|--in-place)",
    b"curl wget sort": rb" (?:-[a-zA-Z\d#]*[oO] |--output)",
    b"git": rb" (?:apply|checkout|restore) ",
    b"find": rb" -delete",
}
"""For each program that can change a file, what else the call must have."""
_TESTS = {name: re.compile(needed).search for names, needed in _NEEDED_BESIDE.items() for name in names.split()}
_PROGRAMS = frozenset(_TESTS)
_REDIRECTS = re.compile(rb">(?<!\)=>)(?<!\) =>)(?!&\d(?![\w.])| ?/dev/null)").search
"""All but a script's `() =>`. To a shell, the signs in `echo a -> b` and `pip install a>=1` redirect too."""
_FOREIGN_SCRIPT = re.compile(rb"((?:python[\d.]*|node) (?:- )?<<'(\w{1,20})')(?=\\+n).{0,20000}?\\n\2\b")
"""A here-document for another language. What that writes is not known."""
_AS_WORDS = bytes(byte if bytes([byte]).isalnum() or byte in b"-_#" else ord(" ") for byte in range(256))


def may_change_files(call: Item) -> bool:
    if call.name == "apply_patch":
        return True
    raw = _FOREIGN_SCRIPT.sub(rb"\1", call.raw) if b"<<'" in call.raw else call.raw
    if _REDIRECTS(raw) or b"\\u003" in raw or rb"\\t" in raw:  # the last is a tab, or starts `\touch`
        return True
    text = raw.replace(b"\\n", b" ").replace(b"\\t", b" ").translate(_AS_WORDS)
    return any(_TESTS[name](text) for name in _PROGRAMS.intersection(text.split()))
