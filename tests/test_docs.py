"""Every Python example in the README and the docs runs."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

import pytest

from tests.support.versions import is_older

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_the_examples_run(page, server, tmp_path, monkeypatch, request, capsys):
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    namespace = {"__name__": "example"}
    for code, shown in re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.S):
        if "import create_deep_agent" in code and is_older("deepagents", "0.7"):
            pytest.skip("deepagents < 0.7 cannot replace a middleware by its name")
        for name, fixture in (("DATABASE_URL", "postgres_url"), ("REDIS_URL", "redis_url")):
            if name in code:
                monkeypatch.setenv(name, request.getfixturevalue(fixture))
        result = eval(compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(result):
            asyncio.run(result)
        assert shown in capsys.readouterr().out
    assert not server.refused


@every_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
