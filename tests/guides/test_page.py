"""The runner of the pages, and that it is given every guide."""

import os
from pathlib import Path

import pytest

from tests.guides.page import run_page
from tests.support.harness import ROOT

PAGE = """
```yaml
# a.yml
note: it's $HOME
```
```sh
steps=1,200
ls absent  # fails
```
<!-- not run: it needs a GPU -->
```sh
exit 3
```
```sh
cat a.yml | tee b.yml
echo "took $steps steps in   3.5e-2 s"
```
```text
took 7 ... in 12 s
```
"""


@pytest.fixture
def run(tmp_path):
    def run_text(text):
        (tmp_path / "page.md").write_text(text)
        (tmp_path / "reader").mkdir()
        return run_page(tmp_path / "page.md", tmp_path / "reader", dict(os.environ))

    return run_text


def test_blocks_share_a_shell_and_a_folder(run):
    assert run(PAGE).of("cat") == "# a.yml\nnote: it's $HOME\ntook 1,200 steps in   3.5e-2 s\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [("  # fails", ""), ("ls absent", "ls"), ("cat a.yml", "cat c.yml"), ("12 s", "12 min")],
)
def test_a_wrong_page_is_noticed(run, old, new):
    with pytest.raises(AssertionError):
        run(PAGE.replace(old, new))


def test_every_guide_is_followed():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    guides = [f"guides/{page.name}" for page in (ROOT / "docs/guides").glob("*.md")]
    assert [page for page in guides if f'"{page}"' not in tests] == []
