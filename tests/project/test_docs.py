"""The docs: each page's `python` blocks run in order, `py` blocks compile, and links and paths exist."""

import ast
import re
import sys
import unittest
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec

import pytest

from tests.support.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page):
    return re.findall(r"^```(python|py)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name
)
def test_examples_run(db, isolated_registry, monkeypatch, page):
    name = f"manual_{page.stem.replace('-', '_')}"
    module = module_from_spec(ModuleSpec(name, SourceFileLoader(name, str(page))))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, source in find_code_blocks(page):
        code = compile(
            source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if language == "py" else 0
        )
        if language == "python":
            exec(code, vars(module))
    result = unittest.TestResult()
    for case in unittest.defaultTestLoader.loadTestsFromModule(module):
        for test in case:
            test.run(result)
    assert result.wasSuccessful(), result.errors + result.failures


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_test_paths_exist(page):
    """A test file must be named by its path from the repository's root."""
    paths = re.findall(r"`(tests/[\w./-]*|[\w/]*\btest_\w+\.py)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
