"""Check the docs' examples with mypy and pyright: `python -m tests.typecheck_docs`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.test_docs import PAGES

CHECKERS = [
    # A later example may use a name again for something else.
    ["mypy", "--config-file=", "--allow-redefinition"],
    ["pyright", "--pythonpath", sys.executable],
]


def as_module(page):
    """A page's examples as one coroutine, since they may `await`. Lines keep their numbers."""
    lines, inside = ["async def examples() -> None:"], False
    for line in page.read_text(encoding="utf-8").splitlines()[1:]:
        inside = inside and line != "```"
        lines.append(f"    {line}" if inside else "")
        inside = inside or line == "```python"
    return "\n".join([*lines, "    pass\n"])


def main():
    with tempfile.TemporaryDirectory() as folder:
        for page in PAGES:
            name = f"{page.stem.replace('-', '_')}_md.py"
            Path(folder, name).write_text(as_module(page), encoding="utf-8")
        runs = [subprocess.run([sys.executable, "-m", *checker, folder]) for checker in CHECKERS]
    return any(run.returncode for run in runs)


if __name__ == "__main__":
    sys.exit(main())
