"""Every link in the manual, and every mention of one of its pages elsewhere, leads somewhere."""

import collections
import os
import pathlib
import re

import fixtures
import testtools

ROOT = pathlib.Path(__file__).parents[2]
PAGES = (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md")))
FOLDERS_THAT_MENTION_PAGES = ("nvlink_sched", "etc", "tools", "devstack", "releasenotes")

CODE_BLOCK = re.compile(r"(?ms)^ *```.*?^ *```$")
INLINE_CODE = re.compile(r"`[^`]*`")
HEADING = re.compile(r"(?m)^#+ +(.*?) *$")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
URL = re.compile(r"[a-z]+:")
MENTION = re.compile(r"(?<![\w/-])docs/[\w-]+\.md(?:#[\w-]+)?")


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives a page's headings. It numbers those that repeat."""
    seen = collections.Counter()
    for heading in HEADING.findall(prose(page)):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def resolves(path, anchor):
    return path.exists() and (not anchor or (path.suffix == ".md" and anchor in anchors(path)))


def broken_links(page):
    for target in LINK_TARGET.findall(INLINE_CODE.sub("", prose(page))):
        name, _, anchor = target.partition("#")
        if not URL.match(target) and not resolves(page.parent / name if name else page, anchor):
            yield target


def broken_mentions(path, root=ROOT):
    for mention in MENTION.findall(path.read_text(encoding="utf-8", errors="replace")):
        name, _, anchor = mention.partition("#")
        if not resolves(root / name, anchor):
            yield mention


def files_that_mention_pages():
    yield ROOT / "tox.ini"
    for top in FOLDERS_THAT_MENTION_PAGES:
        for folder, subfolders, names in os.walk(ROOT / top):
            # Caches, such as .terraform, are not the project's.
            subfolders[:] = [each for each in subfolders if not each.startswith((".", "__"))]
            yield from (pathlib.Path(folder, name) for name in names)


class Docs(testtools.TestCase):
    def assertNoneBroken(self, find_broken, paths):
        broken = [f"{p.relative_to(ROOT)}: {each}" for p in paths for each in find_broken(p)]
        self.assertEqual([], broken)

    def test_each_link_resolves(self):
        self.assertNoneBroken(broken_links, PAGES)

    def test_each_page_that_is_mentioned_exists(self):
        self.assertNoneBroken(broken_mentions, files_that_mention_pages())

    def test_a_missing_page_or_heading_is_found(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        page = root / "docs" / "page.md"
        page.parent.mkdir()
        page.write_text(
            "# A job's `life`\n## Twice\n## Twice\n```sh\n# A comment\n[code](in-a-block.md)\n```\n"
            "[a](#a-jobs-life) [b](page.md#twice-1) [c](https://example.org/#x) `[d](inline.md)`\n"
            "[e](gone.md) [f](#a-comment) [g](page.md#twice-2)\n"
            "See docs/page.md#twice, docs/page.md#never and docs/gone.md.\n"
        )
        self.assertEqual(["gone.md", "#a-comment", "page.md#twice-2"], list(broken_links(page)))
        self.assertEqual(["docs/page.md#never", "docs/gone.md"], list(broken_mentions(page, root)))
