"""Each page's Python, block after block, with a small model in place of the published one."""

import re

import pytest

from jax_moe import LLM
from tests.support.processes import ROOT, free_port, job, slurm
from tests.support.servers import running

MODEL = "openai/gpt-oss-20b"
PAGES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", sorted(PAGES.keys() - {"serving.md", "several-gpus.md"}))
def test_a_page(narrow, page):
    exec(PAGES[page].replace(MODEL, str(narrow.mxfp4)), names := {})
    assert names.keys() & {"llm", "model", "experts"}


def test_serving(narrow):
    with running(LLM(narrow.mxfp4)._engine) as server:
        exec(PAGES["serving.md"].replace(MODEL, "m").replace("http://127.0.0.1:8000", server.url), names := {})
    assert names["reply"].output_text


def test_several_gpus(narrow):
    code, port = PAGES["several-gpus.md"].replace(MODEL, str(narrow.mxfp4)), free_port()
    codes, logs = job(2, lambda rank: ["-c", code], lambda rank: slurm(port, rank))
    assert codes == [0, 0], logs


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
