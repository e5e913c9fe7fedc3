"""The manual's pages, as the tests of the docs read them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str

    def commands(self):
        """The words of each shell command, without the variables that are set for it."""
        lines = re.split(r"\n|&&", self.text.replace("\\\n", " "))
        commands = (shlex.split(re.sub(r"^([A-Z_]+=\S+ )+", "", line), comments=True) for line in lines)
        return [words for words in commands if words]


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        tokens = MarkdownIt().enable("table").parse(self.text)
        inline = [child for token in tokens for child in token.children or ()]
        self.blocks = [
            Block(f"{path.name}:{token.map[0] + 1}", token.info, token.content)
            for token in tokens
            if token.type in ("fence", "code_block")
        ]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [token.attrs[key] for token in inline for key in ("href", "src") if key in token.attrs]
        headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
        self.anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    def section(self, heading):
        """The text from a second-level heading to the next."""
        return self.text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


PAGES = {path: Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCKS = [block for page in PAGES.values() for block in page.blocks]
SPANS = sorted({span for page in PAGES.values() for span in page.spans})
