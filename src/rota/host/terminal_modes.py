"""A terminal's modes by their names, so that they mean the same on another system."""

import termios

_FLAGS = (
    "IGNPAR INPCK ISTRIP INLCR IGNCR ICRNL IXON IXANY IXOFF IMAXBEL",
    "OPOST ONLCR OCRNL ONOCR ONLRET",
    "",
    "ISIG ICANON ECHO ECHOE ECHOK ECHONL NOFLSH TOSTOP IEXTEN ECHOCTL ECHOKE",
)
_KEYS = "VINTR VQUIT VERASE VKILL VEOF VSTART VSTOP VSUSP VREPRINT VWERASE VLNEXT"
_IUTF8 = 0x4000  # on Linux and on macOS; Python has no name for it before 3.13


def read(descriptor: int) -> dict[str, int]:
    found = termios.tcgetattr(descriptor)
    modes = {name: int(bool(found[word] & bit)) for name, word, bit in _bits()}
    return modes | {name: ord(found[6][getattr(termios, name)]) for name in _KEYS.split()}


def write(descriptor: int, modes: dict[str, int]) -> None:
    found = termios.tcgetattr(descriptor)
    for name, word, bit in _bits():
        if name in modes:
            found[word] = found[word] | bit if modes[name] else found[word] & ~bit
    for name in modes.keys() & _KEYS.split():
        # macOS turns one off by 255.
        found[6][getattr(termios, name)] = modes[name] if 0 <= modes[name] < 255 else 0
    termios.tcsetattr(descriptor, termios.TCSANOW, found)


def _bits() -> list[tuple[str, int, int]]:
    named = [
        (name, word, getattr(termios, name)) for word, names in enumerate(_FLAGS) for name in names.split()
    ]
    return [*named, ("IUTF8", 0, _IUTF8)]
