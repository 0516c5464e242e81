"""What a reader had to skip in a file. It notes that here, and reads on."""

import re

import attrs
import msgspec

from mitmcodex.protocol.text import counted

_NAMED = 10
_JSON = msgspec.json.Decoder(msgspec.Raw)


@attrs.define
class Damage:
    first: str = ""
    """The first fault with its place, as the end of a sentence about the file."""
    others: list[str] = attrs.field(factory=list)
    """The places of the faults after it."""
    partial_turns: int = 0
    """How many turns were read without a part that was lost."""
    cut: str = ""
    """The place of an end that is cut short. A crash or a running writer leaves one, so it is no fault."""

    def note(self, place: str, fault: str) -> None:
        if self.first:
            self.others.append(place)
        else:
            self.first = f"{place}: {fault}"

    @property
    def faults(self) -> str:
        if not self.others:
            return self.first
        more = f", and {len(self.others) - _NAMED:,} more" if self.others[_NAMED:] else ""
        return f"{self.first}. Also damaged: {', '.join(self.others[:_NAMED])}{more}"

    def salvage(self, turns: int) -> str:
        """A sentence about what could be read all the same."""
        partial = f", {self.partial_turns:,} of them only in part" if self.partial_turns else ""
        return f" {counted(turns, 'turn')} could be read{partial}." if turns else ""


def is_cut_short(line: bytes) -> bool:
    """Whether a file's last line is the start of a JSON object. After a power cut, zeros may follow it."""
    if line.endswith(b"\n"):
        return False
    text = line.rstrip(b"\0")
    try:
        _JSON.decode(text)
    except msgspec.DecodeError as error:
        place = re.search(r"\(byte (\d+)\)", str(error))
        return not place or int(place[1]) >= len(text)
    except (RecursionError, ValueError):
        return False
    return text != line
