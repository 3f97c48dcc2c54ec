"""Throwaway PostgreSQL and Redis servers on loopback, for tests and benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from glob import glob
from pathlib import Path

import pytest

PASSWORD = "throwaway-Zq81"
DEBIAN_POSTGRES = "/usr/lib/postgresql/*/bin/postgres"


class NotInstalled(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_program(name, *elsewhere):
    if found := shutil.which(name) or next(iter(elsewhere), None):
        return Path(found)
    raise NotInstalled(f"{name} is not installed")


class Server:
    """A server process with a directory and a port of its own."""

    user = None

    def __enter__(self):
        self.port = free_port()
        self.process = None
        # Not under pytest's directory, which another user may not enter.
        self.directory = Path(tempfile.mkdtemp(prefix="tokenwindow-"))
        try:
            self.install()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process:
            self.crash()
        shutil.rmtree(self.directory)

    def install(self):
        pass

    def start(self):
        log = self.directory / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command(), cwd=self.directory, user=self.user, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 60
        while not self.answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.02)

    def crash(self):
        """Stop at once, saving nothing."""
        self.process.send_signal(self.crash_signal)
        self.process.wait()


class Postgres(Server):
    crash_signal = signal.SIGQUIT

    def __init__(self, *, durable=False):
        self.durable = durable
        self.programs = find_program("postgres", *glob(DEBIAN_POSTGRES)).resolve().parent
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.

    @property
    def url(self):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def new_url(self):
        """An empty schema, which is far quicker to make than a database."""
        schema = f"test_{uuid.uuid4().hex}"
        with self.connect() as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"

    def connect(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)

    def install(self):
        (self.directory / "password").write_text(PASSWORD)
        if self.user:
            for path in (self.directory, self.directory / "password"):
                shutil.chown(path, self.user)
        options = "-D data -U tester -A password --pwfile password -E UTF8 --no-locale --no-sync"
        subprocess.run(
            [self.programs / "initdb", *options.split()],
            cwd=self.directory,
            user=self.user,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -N 200 -c unix_socket_directories="
        return [self.programs / "postgres", *options.split(), *([] if self.durable else ["-F"])]

    def answers(self):
        import psycopg

        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True


class Redis(Server):
    crash_signal = signal.SIGKILL

    def __init__(self, *, durable=False, options=()):
        self.options = ["--appendonly", "yes", "--appendfsync", "always"] if durable else []
        self.options += options
        self.program = find_program("redis-server")
        self.used = 0

    @property
    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def new_url(self):
        """An empty database."""
        self.used += 1
        return f"{self.url.removesuffix('0')}{self.used}"

    def connect(self):
        import redis

        return redis.Redis.from_url(self.url)

    def command(self):
        options = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --databases 1000"
        return [self.program, *options.split(), "--save", "", *self.options]

    def answers(self):
        import redis

        try:
            with self.connect() as client:
                return client.ping()
        except redis.ConnectionError:
            return False


def server_or_skip(kind, **settings):
    """A server to enter with `with`. Where servers are required, a missing one is a failure."""
    try:
        return kind(**settings)
    except NotInstalled as missing:
        if os.environ.get("TOKENWINDOW_REQUIRE_SERVERS") == "1":
            pytest.fail(f"{missing}, and TOKENWINDOW_REQUIRE_SERVERS=1")
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def postgres_server():
    with server_or_skip(Postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with server_or_skip(Redis) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_url(postgres_server):
    return postgres_server.url


@pytest.fixture(scope="session")
def redis_url(redis_server):
    return redis_server.url
