"""Runs the manual: each page's ```python blocks in order, as one program in an empty folder.

A block that needs data or hardware that the tests lack is fenced as ```py, and only compiled. The
bucket `s3://bucket` is on a local server.
"""

import re

import pytest
from servers import moto, no_pauses, s3
from support import ROOT, blocks, needs_tensorflow, run_examples

__all__ = ["moto", "no_pauses", "s3"]

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# tests/ray_cluster runs the page on Ray, since it has the cluster.
RUN_HERE = [page for page in PAGES if blocks(page, "python") and page.name != "ray.md"]


@needs_tensorflow
@pytest.mark.parametrize("page", RUN_HERE, ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if any('"s3://bucket/' in block for block in blocks(page, "python")):
        request.getfixturevalue("s3").client.create_bucket(Bucket="bucket")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_other_examples_compile_and_links_resolve(page):
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
