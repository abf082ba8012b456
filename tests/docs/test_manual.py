"""The manual's reference is current, its links lead somewhere, and its guides run."""

import re

import pytest

from tests.docs import reference
from tests.support import ROOT, run_python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def without_code(page):
    return CODE.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_guide(name, folder, blocks=None):
    found = CODE.findall((ROOT / "docs/guides" / name).read_text("utf-8"))
    script = folder / "guide.py"
    script.write_text("\n".join([code for kind, code in found if kind == "python"][:blocks]))
    return run_python(script, cwd=folder).stdout


def test_the_reference_is_that_of_the_docstrings():
    pytest.importorskip("transformers")
    assert reference.PATH.read_text("utf-8") == reference.page(), "python -m tests.docs.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    text = re.sub(r"`[^`]*`", "", without_code(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert not broken


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES if f"({page.relative_to(ROOT)}" not in readme] == [
        "README.md"
    ]


def test_the_guide_to_a_faster_model(tmp_path):
    assert "8 bits are off by" in run_guide("faster_model.md", tmp_path)


def test_the_guide_to_serving(tmp_path):
    assert "4 answers of 8 tokens" in run_guide("serve.md", tmp_path)


def test_the_kernel_of_the_guide_compiles(tmp_path):
    assert "module.so" in run_guide("own_kernel.md", tmp_path, blocks=1)


@pytest.mark.gpu
def test_the_guide_to_your_own_kernel(tmp_path):
    assert "times as fast" in run_guide("own_kernel.md", tmp_path)
