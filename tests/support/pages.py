"""The docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def first_block(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
