import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from docs.generate import pages

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUNBOOKS = sorted(ROOT.glob("alerts/**/*.md"))
SOURCES = ("agent", "alerts", "benchmarks", "dashboards", "helm", "rebalance", "scripts")


def printed(program: str, *arguments: str, cwd: Path = ROOT) -> str:
    module = {"moescope": "moescope", "rebalance": "moescope.cli.rebalance"}[program]
    return subprocess.check_output([sys.executable, "-m", module, *arguments], text=True, cwd=cwd)


def exists(target: Path, anchor: str) -> bool:
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def links(page: Path) -> list[tuple[Path, str]]:
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def test_the_reference_pages_are_current():
    for path, text in pages().items():
        assert path.read_text("utf-8") == text, "run `python -m docs.generate`"


def test_every_link_leads_somewhere():
    everything = [*MANUAL, *RUNBOOKS, ROOT / "CHANGELOG.md"]
    assert [(page.name, link) for page in everything for link in links(page) if not exists(*link)] == []


def test_every_page_that_source_or_chart_names_exists():
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {
        (path.name, file, anchor)
        for path in files
        if path.suffix != ".pyc"
        for file, anchor in re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text("utf-8", "ignore"))
    }
    assert named and [each for each in named if not exists(ROOT / each[1], each[2])] == []


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in MANUAL[1:]} <= {target for target, _ in links(MANUAL[0])}


@pytest.mark.parametrize("program", ["moescope", "rebalance"])
def test_every_option_that_is_shown_exists(program):
    text = "\n".join(page.read_text("utf-8") for page in MANUAL + RUNBOOKS).replace("\\\n", " ")
    code = "\n".join(span for _, span in re.findall(r"(```|`)(.*?)\1", text, re.DOTALL))
    shown: dict[tuple[str, ...], set[str]] = {}
    for line in re.findall(rf"(?:^|\$ |-- |/bin/|=\S* ){program} ([^|#\n]*)", code, re.MULTILINE):
        words = line.partition(" -- ")[0].split()
        command = tuple(words[:1]) if words and not words[0].startswith("-") else ()
        shown.setdefault(command, set()).update(word for word in words if word.startswith("--"))
    for command, options in shown.items():
        assert options <= set(re.findall(r"--[\w-]+", printed(program, *command, "--help"))), command


def test_the_examples_of_placement_print_what_the_manual_shows(tmp_path):
    (tmp_path / "agent").symlink_to(ROOT / "agent")
    examples = re.findall(r"^\$ rebalance (.*)\n([^`]*)", (ROOT / "docs/balance.md").read_text("utf-8"), re.MULTILINE)
    assert examples
    for command, shown in examples:
        lines = printed("rebalance", *shlex.split(command), cwd=tmp_path).splitlines()
        assert set(shown.splitlines()) - {"..."} <= set(lines)
