"""Lets an untrusted full-screen program draw on a terminal, and do nothing else to it."""

import re

from sandyard.cli.escapes import EscapeFilter

# A group with a name leaves the terminal changed until its entry in `_UNDOING` is sent.
_DRAWING = re.compile(
    r"""
      \x1b\[ [0-9;]* [@A-GHIJLMPSTXZ`abdefgsu]              # moving, inserting, erasing, scrolling, tab stops
    | \x1b [78DEHM>c] | \x1b\[ !p | \x1b\[ 4l               # the same, and resets
    | \x1b\[ (?: [56]n | >?0?c )                            # questions whose answers are only numbers
    | [\x07\x0b\x0c\x0f]
    | (?P<region> \x1b\[ [0-9;]* r )
    | (?P<inserting> \x1b\[ 4h )
    | (?P<cursor_shape> \x1b\[ [0-9]? [ ]q )
    | (?P<keypad> \x1b= )
    | (?P<line_drawing> \x1b [()] [0B] | \x0e )
    """,
    re.VERBOSE,
)
_UNDOING = {
    "region": "\x1b7\x1b[r\x1b8",  # Setting a region moves the cursor, so it is saved meanwhile.
    "inserting": "\x1b[4l",
    "cursor_shape": "\x1b[0 q",
    "keypad": "\x1b>",
    "line_drawing": "\x1b(B\x0f",
}

_MODE_SWITCH = re.compile(r"\x1b\[\?(?P<modes>[0-9;]+)(?P<state>[hl])")
_USUAL_STATES = {
    **dict.fromkeys(["7", "25"], "h"),  # wrapping, a visible cursor
    **dict.fromkeys(["1", "5", "6", "12", "69"], "l"),  # cursor keys, reverse video, origin, blinking, side margins
    **dict.fromkeys(["47", "1047", "1048", "1049"], "l"),  # the alternate screen
    **dict.fromkeys(["1000", "1002", "1003", "1004", "1005", "1006", "1015"], "l"),  # the mouse, focus
    **dict.fromkeys(["2004", "2026"], "l"),  # bracketed paste, synchronised drawing
}


class ScreenFilter(EscapeFilter):
    """Also keeps cursor and mode codes. Titles, the clipboard, links and the window itself stay out of reach."""

    def __init__(self) -> None:
        super().__init__()
        self._states: dict[str, str] = {}
        self._changes: set[str | None] = set()

    def finish(self) -> str:
        """Return what undoes the modes that a program left on, as one does when it is killed."""
        modes = [
            f"\x1b[?{mode}{usual}" for mode, usual in _USUAL_STATES.items() if self._states.get(mode, usual) != usual
        ]
        others = [code for change, code in _UNDOING.items() if change in self._changes]
        return "".join([*modes, *others, super().finish()])

    def _replace(self, control: re.Match[str]) -> str:
        if drawing := _DRAWING.fullmatch(control[0]):
            self._changes.add(drawing.lastgroup)
            return control[0]
        if switch := _MODE_SWITCH.fullmatch(control[0]):
            modes = [mode for mode in switch["modes"].split(";") if mode in _USUAL_STATES]
            self._states |= dict.fromkeys(modes, switch["state"])
            return f"\x1b[?{';'.join(modes)}{switch['state']}" if modes else ""
        return super()._replace(control)
