"""Fails if a link in the manual leads to no file or no heading. `./dev lint` runs it.

Pages link to sources all over the checkout, so this can't run in a test's sandbox. The arguments
are source files, whose mentions of pages are checked too.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!\w+://)(\S+?)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page}: {link} leads nowhere"


def broken_mentions(source: Path) -> Iterator[str]:
    for path in re.findall(r"\bdocs/[\w/-]+\.md", source.read_text(encoding="utf-8")):
        if not Path(path).exists():
            yield f"{source}: there is no {path}"


def main() -> None:
    pages = [*Path().glob("*.md"), *Path("docs").rglob("*.md")]
    problems = [problem for page in pages for problem in broken_links(page)]
    problems += [problem for source in sys.argv[1:] for problem in broken_mentions(Path(source))]
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
