"""How the agent says no."""


class Refusal(Exception):
    """`code` is that of the matching error in the API: invalid, not_found, conflict or rate_limited."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
