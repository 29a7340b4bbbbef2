"""`--env-file`."""

import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from ..models.errors import InvalidError


def read_env_file(path: Path) -> dict[str, str | None]:
    """In the usual `.env` form: comments, quotes and `export` are understood, and nothing is expanded."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not in UTF-8; save it again in that encoding.") from None
    variables = {}
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and not re.fullmatch(r"[A-Za-z0-9_.-]+", line.key)):
            blank = re.match(r"\s*", line.original.string)
            number = line.original.line + (blank[0].count("\n") if blank else 0)
            raise InvalidError(f"{path}, line {number}: expected NAME=VALUE, in UTF-8 and with any quote closed.")
        if line.key:
            variables[line.key] = line.value
    return variables
