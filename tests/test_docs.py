"""Runs the manual: each page's Python blocks and `pipesim` commands, in order, in a new folder.

A block whose first line is `# file: NAME` is written to that file. A command whose comment says
`exits N` must do so. `<!-- not run -->` on the line before a block leaves it out.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_commands(script, cli):
    for line in script.replace("\\\n", " ").splitlines():
        if not line.startswith("pipesim "):
            continue
        _, *words = shlex.split(line, comments=True)
        target = words[-1] if words[-2:-1] == [">"] else None
        outcome = cli(*(words[:-2] if target else words))
        expected = re.search(r"#.*exits (\d)", line)
        assert outcome.code == (int(expected[1]) if expected else 0), f"{line}\n{outcome.err}"
        if target:
            Path(target).write_text(outcome.out, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_snippets_run(page, cli, capsys):
    shutil.copytree(ROOT / "scenarios", "scenarios")
    namespace = {"__name__": "__main__"}
    for skipped, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if skipped:
            continue
        if file := re.match(r"# file: (\S+)\n", code):
            Path(file[1]).write_text(code[file.end() :], encoding="utf-8")
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
            capsys.readouterr()
        elif language == "bash":
            run_commands(code, cli)


def anchors(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
