"""Runs the code in the manual: each page's ```python blocks in order, in a process of its own."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Every other example is run here, without arguments.
RUN_ELSEWHERE = {
    "any_framework.py": "test_frameworks_agree.py::test_the_example_prints_one_digest",
    "lifecycle.py": "trainers/test_on_ranks.py::test_the_example_of_a_models_whole_life",
    "load_sharded.py": "checkpoint/loading/test_published.py::"
    "test_smollm2_generates_the_same_text_under_fsdp2_and_tensor_parallelism",
}
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name not in RUN_ELSEWHERE]

BACKEND_OF = {
    **dict.fromkeys(["torch", "accelerate", "lightning", "peft", "transformers"], "torch"),
    **{name: name for name in ("keras", "mindspore", "paddle")},
}


def blocks(page, language):
    """Each fenced block, with the number of its first line."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(rf"^( *)```{language}\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, match.start(2)), re.sub(f"(?m)^{match[1]}", "", match[2])


def script_of(page):
    """The page's code at the page's own line numbers, so that a traceback points into it."""
    script = ""
    for line, code in blocks(page, "python"):
        script += "\n" * (line - script.count("\n")) + code
    return script


def backends_of(script):
    """A page needs all that it imports, since a block may use what an earlier one made."""
    try:
        nodes = list(ast.walk(ast.parse(script)))
    except SyntaxError:
        return []  # Running it will show the error.
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.removeprefix("hyperinit.platforms.").partition(".")[0] for name in names}
    return sorted({BACKEND_OF[package] for package in packages & BACKEND_OF.keys()})


def case(path, script):
    needed = backends_of(script)
    marks = [pytest.mark.backend(*needed)] if needed else []
    if needed and path in PAGES:  # The choice of a backend depends on what else is installed.
        marks.append(pytest.mark.together)
    if re.search(r"hf://|from_pretrained\(\"[\w-]+/", script):
        marks.append(pytest.mark.published)
    return pytest.param(path, marks=marks, id=str(path.relative_to(ROOT)))


def run(script, folder):
    result = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [case(page, script_of(page)) for page in PAGES if script_of(page)])
def test_the_code_on_a_page_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page), encoding="utf-8")
    printed = run(script, tmp_path)
    for _, shown in blocks(page, "text"):
        assert shown in printed


@pytest.mark.parametrize("path", [case(path, path.read_text("utf-8")) for path in EXAMPLES])
def test_an_example_runs(path, tmp_path):
    run(path, tmp_path)


@pytest.mark.parametrize(("example", "test"), RUN_ELSEWHERE.items())
def test_an_example_that_is_not_run_here_still_has_its_test(example, test):
    file, name = test.split("::")
    assert (ROOT / "examples" / example).is_file()
    assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_an_included_file_is_linked_just_before(page):
    """Only the site shows its code."""
    text = page.read_text(encoding="utf-8")
    for included in re.finditer(r"(?m)^--8<--\n(examples/[^\s:]+)", text):
        links = re.findall(r"\]\(\.\./(examples/\S+)\)", text[: included.start()])
        assert links[-1] == included[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
