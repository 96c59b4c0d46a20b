"""The manual's links, quoted messages and generated pages agree with the repository."""

import ast
import re
import runpy
from collections import Counter

import pytest

from eagle_swap.train.config import RECIPE_DIRECTORY, RECIPE_KEYS
from helpers.manual import CODE_BLOCK_PATTERN, REPOSITORY_ROOT, list_pages, read_page

PLACEHOLDER = "…"


def list_link_targets(page):
    text = re.sub(r"`[^`\n]*`", "", CODE_BLOCK_PATTERN.sub("", read_page(page)))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'<img src="([^"]+)"', text)
    return [target for target in targets if "://" not in target]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings."""
    headings = re.findall(r"^#+ (.+)$", CODE_BLOCK_PATTERN.sub("", read_page(page)), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{index}" if index else slug for slug, count in counts.items() for index in range(count)}


def iter_message_templates(node):
    """Yield each string under `node` that is not a docstring, with `PLACEHOLDER` for each formatted value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else PLACEHOLDER for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iter_message_templates(child)


@pytest.mark.parametrize("page", list_pages())
def test_page_has_no_broken_link_or_anchor(page):
    broken_targets = []
    for target in list_link_targets(page):
        file_name, _, anchor = target.partition("#")
        path = (REPOSITORY_ROOT / page).parent / file_name if file_name else REPOSITORY_ROOT / page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken_targets.append(target)
    assert broken_targets == []


def test_readme_has_table_row_for_each_page():
    linked_pages = re.findall(r"^\| \[[^]]+\]\((docs/[^)]+)\) \|", read_page("README.md"), re.MULTILINE)
    assert sorted(linked_pages) == [page for page in list_pages() if page.startswith("docs/")]


def test_troubleshooting_quotes_only_messages_of_the_source():
    paths = {path.resolve() for name in ("eagle_swap", "adapters") for path in (REPOSITORY_ROOT / name).rglob("*.py")}
    templates = "\n".join(text for path in paths for text in iter_message_templates(ast.parse(path.read_bytes())))
    first_cells = re.findall(r"^\| (`.+?`) \|", read_page("docs/troubleshooting.md"), re.MULTILINE)
    messages = re.findall(r"`([^`]+)`", "".join(first_cells))
    assert messages and [message for message in messages if message not in templates] == []


def test_hyperparameters_page_has_each_recipe_and_key():
    first_cells = re.findall(r"^\| (`.+?`) \|", read_page("docs/hyperparameters.md"), re.MULTILINE)
    recipe_names = [path.stem for path in RECIPE_DIRECTORY.glob("*.yaml")]
    assert set(re.findall(r"`([^`]+)`", "".join(first_cells))) == {*recipe_names, *RECIPE_KEYS}


@pytest.mark.parametrize("file_name", ["reference.md", "python-api.md"])
def test_generated_page_is_current(file_name):
    render_page = runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "generate_reference.py"))["PAGE_RENDERERS"][
        file_name
    ]
    is_current = read_page(f"docs/{file_name}") == render_page()
    assert is_current, f"docs/{file_name} is stale. Run: python scripts/generate_reference.py"
