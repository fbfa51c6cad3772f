"""MkDocs hooks that add what lies outside this folder: the README, examples and docstrings."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

import hyperinit
import hyperinit.plugins

ROOT = Path(__file__).parent.parent
TOP_PAGES = {"README.md": "index.md", **{n: n for n in ("CHANGELOG.md", "CONTRIBUTING.md")}}
OUTSIDE = re.compile(r"\]\((?:\.\./)?((?:examples/|LICENSE)[^)]*)\)")
FIRST = ["init_empty_weights", "materialize", "load", "verify", "summary"]
NOT_IMPORTED = {  # Each needs a package that the site does not.
    "hyperinit.trainers.accelerate": ["Accelerator"],
    "hyperinit.trainers.transformers": ["Trainer"],
    "hyperinit.trainers.lightning": ["Fabric", "Materialize"],
    "hyperinit.platforms.mindspore": ["init_parameters"],
    "hyperinit.platforms.paddle": ["DistributedInputSpec"],
    "hyperinit.testing": ["ConformanceSuite"],
}
OPTIONS = {
    # Only hyperinit makes these, so their constructors are private.
    **dict.fromkeys(["LoadReport", "Origin", "StoredTensor"], "merge_init_into_class: false"),
    "ConformanceSuite": "inherited_members: true, filters: ['!^_', '!^test_']",
}
NOT_SEARCHED = "---\nsearch: {exclude: true}\n---"


def on_files(files, config):
    def add(name, content, **options):
        files.append(File.generated(config, name, content=content, **options))

    for name, page in TOP_PAGES.items():
        add(page, (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "]("))
    add("reference.md", reference())
    pages = files.documentation_pages()
    for path in {path for page in pages for path in OUTSIDE.findall(page.content_string)}:
        add(page_of(path), listing(path), inclusion=InclusionLevel.NOT_IN_NAV)
    return files


def on_page_markdown(markdown, **_):
    return OUTSIDE.sub(lambda link: f"]({page_of(link[1])})", markdown)


def page_of(path):
    return re.sub(r"\W", "-", path) + ".md"


def listing(path):
    """A file, or a folder's Python files, as a page. One that does not exist fails the build."""
    shown = sorted((ROOT / path).glob("**/*.py")) if (ROOT / path).is_dir() else [ROOT / path]
    parts = (
        f"`{file.relative_to(ROOT)}`\n\n````{file.suffix[1:]}\n{file.read_text('utf-8')}\n````"
        for file in shown
    )
    return "\n\n".join([NOT_SEARCHED, f"# {path}", *parts])


def reference():
    sections = {
        "hyperinit": dict.fromkeys([*FIRST, *sorted(hyperinit.__all__, key=str.swapcase)]),
        **NOT_IMPORTED,
        "hyperinit.plugins": hyperinit.plugins.__all__,
    }
    lines = ["# API reference"]
    for module, names in sections.items():
        lines.append(f"## `{module}`")
        lines += [
            f"::: {module}.{name}\n    options: {{{OPTIONS.get(name, '')}}}"
            for name in names
            if name != "hookimpl"  # It is pluggy's.
        ]
    return "\n\n".join(lines)
