"""A real model behind `transformers serve`, on loopback. Import the fixture where it is used."""

import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class LiveServer:
    url: str
    model: str = MODEL

    def chat(self, max_tokens=16, **options):
        # The server reads the older spelling of the limit, which ChatOpenAI would rename.
        options = {"temperature": 0, "extra_body": {"max_tokens": max_tokens}, **options}
        return ChatOpenAI(model=self.model, base_url=f"{self.url}/v1", api_key="none", **options)

    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model)


@pytest.fixture(scope="session")
def live_server(tmp_path_factory):
    program = Path(sys.executable).with_name("transformers")
    if not program.exists():
        pytest.skip("needs torch and transformers[serving]")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("live") / "server.log"
    command = [program, "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            _wait_for(f"http://127.0.0.1:{port}", process, log)
            yield LiveServer(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def _wait_for(url, process, log):
    deadline = time.monotonic() + 600  # The first run downloads the model.
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{url}/health", timeout=5).close()
        except OSError:
            time.sleep(0.5)
        else:
            return
    pytest.fail(f"transformers serve did not start:\n{log.read_text()[-2000:]}")
