"""What the agent does differently on gVisor and on a Linux of the guest's own."""

from abc import ABC, abstractmethod

from .family import Family


class Kernel(ABC):
    """Making one prepares the guest, after `system.boot`."""

    @abstractmethod
    def family(self, name: int | str) -> Family: ...

    @abstractmethod
    def limit(self, memory: int, processes: int) -> None: ...

    @abstractmethod
    def fuse_source(self) -> tuple[str, str]:
        """The source and type of a FUSE mount whose server has heard of each close by the time that it returns."""

    @abstractmethod
    def freeze(self) -> None:
        """Before a save."""

    @abstractmethod
    def thaw(self, now: int) -> None:
        """`now` is the host's time, in nanoseconds."""

    @abstractmethod
    def was_moved(self, directory: str) -> bool:
        """Whether it holds files of the image's that are unchanged, but were elsewhere."""
