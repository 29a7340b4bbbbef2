"""Text of a size that a model's context can take."""

LIMIT = 20_000


class Clipped:
    """Keeps the start and the end of all that is added, and says how much is missing between them."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._half, self._start, self._end, self._length = limit // 2, "", "", 0

    def add(self, text: str) -> None:
        room = self._half - len(self._start)
        self._start += text[:room]
        self._end = (self._end + text[room:][-self._half :])[-self._half :]
        self._length += len(text)

    def __str__(self) -> str:
        cut = self._length - len(self._start) - len(self._end)
        text = self._start + f"\n[... {cut} characters were cut here ...]\n" * bool(cut) + self._end
        return text.encode(errors="replace").decode()


def clip(text: str, limit: int = LIMIT) -> str:
    (clipped := Clipped(limit)).add(text)
    return str(clipped)


def lines(*parts: object) -> str:
    """Those that are not empty."""
    return "\n".join(text for part in parts if part and (text := str(part).rstrip("\n")))
