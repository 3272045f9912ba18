"""Makes untrusted text safe to show on a terminal.

What may pass is listed, and every other control character goes. The patterns for whole sequences only keep their
payloads from showing as litter: safety does not rest on their matching what a terminal would take for one.
"""

import re

_CONTROL = re.compile(
    r"""
      (?P<kept> \x1b\[ [0-9;:]{0,64} [mK] | [\r\x08] )                          # colours, and redrawing the line
    | (?: \x1b\[ | \x9b ) [0-?]{0,64} [ -/]{0,4} [@-~]?                         # any other CSI
    | (?: \x1b[\]PX^_] | [\x90\x98\x9d-\x9f] ) [^\x07\x1b\x9c\n]{0,4096} \x07?  # OSC, DCS, SOS, PM, APC
    | \x1b [ -/]{0,4} [0-~]?                                                    # any other escape
    | [\x00-\x07\x0b-\x1f\x7f-\x9f]                                             # C0 but tab and newline; C1
    """,
    re.VERBOSE,
)


def plain(text: str) -> str:
    """Return `text` with no escape sequence, and no control character but tab and newline."""
    return _CONTROL.sub("", text)


class EscapeFilter:
    """Like `plain` for a stream, but keeps colours and the redrawing of the current line.

    The result is the same wherever the stream is cut into pieces.
    """

    def __init__(self) -> None:
        self._unfinished = ""
        self._styled = False

    def feed(self, text: str) -> str:
        """Return what can be shown now; a sequence that may go on in the next piece is held back."""
        text, self._unfinished = self._unfinished + text, ""
        return _CONTROL.sub(self._replace, text)

    def finish(self) -> str:
        """Return what puts the terminal's colours back, so that the stream cannot hide what follows it."""
        return "\x1b[0m" if self._styled else ""

    def _replace(self, control: re.Match[str]) -> str:
        if kept := control["kept"]:
            self._styled |= kept.endswith("m")
            return kept
        if control.end() == len(control.string):
            self._unfinished = control[0]
        return ""
