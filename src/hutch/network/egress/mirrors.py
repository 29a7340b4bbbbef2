"""Package mirrors. A request for what one mirrors is redirected to it, which every package manager follows."""

from collections import defaultdict
from urllib.parse import SplitResult, urlsplit

from ...models.rules import Rule, parse_rule


class Mirrors:
    def __init__(self, urls: dict[str, str]) -> None:
        """`rules` has, for each host and port that is mirrored, those that match its mirrors."""
        self.rules: dict[tuple[str, int], list[Rule]] = defaultdict(list)
        self._paths: dict[tuple[str, int], list[tuple[str, str]]] = defaultdict(list)
        for original, mirror in sorted(urls.items(), reverse=True):  # The longest path first.
            host, port = _origin(urlsplit(mirror))
            origin = _origin(urlsplit(original))
            self.rules[origin].append(parse_rule(f"[{host}]:{port}"))
            self._paths[origin].append((urlsplit(original).path.rstrip("/"), mirror.rstrip("/")))
        self.names = {name for name, _ in self.rules}

    def location(self, name: str, port: int, target: str) -> str | None:
        for path, mirror in self._paths.get((name, port), []):
            if target.startswith(path) and target[len(path) :][:1] in ("", "/", "?"):
                return mirror + target[len(path) :]
        return None


def _origin(url: SplitResult) -> tuple[str, int]:
    return str(url.hostname), url.port or (443 if url.scheme == "https" else 80)
