"""How the agent says no."""


class Refusal(Exception):
    """`code` is that of the matching error in the API: invalid, not_found or conflict."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
