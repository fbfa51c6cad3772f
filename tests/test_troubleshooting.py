"""The page of errors must quote words that the package really says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_each_quotation_is_in_a_message():
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", page)
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("hyperinit/**/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    said = "\n".join(str(node.value) for node in texts)
    assert len(quoted) > 10
    assert [words for words in quoted if words not in said] == []
