"""Reads the Markdown pages of the manual."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read_page(relative_path):
    return (REPOSITORY_ROOT / relative_path).read_text(encoding="utf-8")


def list_pages():
    """Return the path of each page, relative to the repository root."""
    paths = [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")]
    return sorted(path.relative_to(REPOSITORY_ROOT).as_posix() for path in paths)
