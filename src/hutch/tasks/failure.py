"""What ends a step of a task early."""

from ..models.tasks import FailureKind


class Failure(Exception):
    def __init__(self, kind: FailureKind, message: object) -> None:
        self.kind, self.message = kind, str(message)[:2000].encode(errors="replace").decode()
        super().__init__(self.message)


def tells_of_a_full_disk(text: object) -> bool:
    """In the words of the C library, or of git."""
    return any(words in str(text) for words in ("No space left", "Out of diskspace", "quota exceeded"))


class Passing(Failure):
    """One that another try may not meet."""


class Lost(Exception):
    """A sandbox is gone, or no longer the one that the task knew. The message says why."""
