"""The blobs that stay on an SSH host for its user's next job."""

import errno
import io
import os
import threading

import psutil
import pytest

from rota.agent import lasting_cache
from rota.agent.lasting_cache import LastingCache
from rota.client.files import snapshots
from rota.host.files.archives import digest_of
from rota.model.jobs.task_spec import Command, TaskSpec

from support.clusters import until

pytestmark = pytest.mark.slow
SIZE = 300 << 10


class Host:
    def __init__(self, directory):
        self.directory = directory
        self.kept = directory / "cache"
        self.cache = LastingCache(self.kept)

    def job(self, name, files, send=()):
        """Its spec and its blobs, as an agent has them."""
        project, blobs = self.directory / name, self.directory / f"{name}.blobs"
        blobs.mkdir()
        for path, content in files.items():
            (project / path).parent.mkdir(parents=True, exist_ok=True)
            (project / path).write_bytes(content)
        taken = snapshots.take(str(project), snapshots.Contents(send))
        for blob, path in taken.blobs.items():
            (blobs / blob).write_bytes(path.read_bytes())
        taken.close()
        return TaskSpec(
            Command(("true",)), str(project), {}, snapshot=taken.snapshot, send=tuple(send)
        ), blobs

    def run(self, name, *contents):
        self.cache.keep(*self.job(name, {f"data{n}": content for n, content in enumerate(contents)}))

    def contents(self):
        return {path.read_bytes() for path in self.kept.glob("*")}

    def sweepers(self):
        return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(self.kept))]


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(lasting_cache, "leaves_too_little", lambda *_: False)
    host = Host(tmp_path)
    yield host
    for process in host.sweepers():
        os.killpg(os.getpgid(process.pid), 9)
        break


def test_a_blob_comes_back_only_if_it_is_whole(host):
    host.run("a", data := os.urandom(SIZE))
    [path] = host.kept.iterdir()
    assert (host.kept.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    assert host.cache.copy_to(path.name, copy := io.BytesIO())
    assert copy.getvalue() == data
    path.write_bytes(bytes(SIZE))  # as after a power cut
    assert not host.cache.copy_to(path.name, copy := io.BytesIO())
    assert (copy.getvalue(), host.contents()) == (b"", set())


def test_the_least_recently_used_go_and_a_large_job_keeps_what_fits(host, monkeypatch):
    monkeypatch.setattr(lasting_cache, "_MOST_BYTES", 2 * SIZE)
    first, second, third, *many = (os.urandom(SIZE) for _ in range(6))
    host.run("a", first, second)
    for path in host.kept.iterdir():
        os.utime(path, (1, 1))
    host.run("b", first)
    host.run("c", third)
    assert host.contents() == {first, third}
    host.run("d", *many)
    kept = host.contents()
    assert len(kept & set(many)) == len(kept) == 2
    host.run("e", *many)
    assert host.contents() == kept


@pytest.mark.parametrize(
    ("secret", "send", "size"),
    [
        (".env", ".env", 9),
        ("token.txt", "./token.txt", 9),
        (".aws/config", ".aws/", 9),
        ("a.kdbx", "a.kdbx", SIZE),
        ("keys/mine", "keys", 9),
        (".config/gcloud/tokens.db", ".config/gcloud", SIZE),
    ],
)
def test_no_blob_with_a_secret_stays(host, secret, send, size):
    small = {f"code{n}.py": os.urandom(SIZE // 3) for n in range(3)}
    data, content = os.urandom(SIZE), os.urandom(size)
    host.cache.keep(*host.job("a", small | {"data": data, secret: content}, [send, "data"]))
    assert data in host.contents()
    assert not any(content in kept for kept in host.contents())


def test_it_gives_way_on_a_short_disk_or_a_full_quota(host, monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    host.run("a", os.urandom(SIZE))
    with monkeypatch.context() as patch:
        patch.setattr(lasting_cache, "copy_range", full)
        host.run("b", os.urandom(SIZE))
    assert not host.contents()
    host.run("c", data := os.urandom(SIZE))
    monkeypatch.setattr(lasting_cache, "leaves_too_little", lambda *_: True)
    host.run("d", os.urandom(SIZE))
    assert host.contents() == {data}
    host.cache.sweep(keep_unused=True)
    assert not host.contents()


def test_a_directory_that_others_can_open_is_not_used(host):
    host.run("a", data := os.urandom(SIZE))
    [path] = host.kept.iterdir()
    host.kept.chmod(0o777)
    host.run("b", os.urandom(SIZE))
    assert not host.cache.copy_to(path.name, io.BytesIO())
    assert host.contents() == {data}


def test_agents_share_it_and_one_sweeper(host, monkeypatch):
    monkeypatch.setattr(lasting_cache, "_MOST_BYTES", 3 * SIZE)
    shared = os.urandom(SIZE)
    agents = [threading.Thread(target=host.run, args=(f"j{n}", shared, os.urandom(SIZE))) for n in range(4)]
    for agent in agents:
        agent.start()
    for agent in agents:
        agent.join()
    assert len(host.contents()) <= 3
    assert all(digest_of(path)[0] == path.name for path in host.kept.iterdir())
    assert len({os.getsid(process.pid) for process in host.sweepers()}) == 1


def test_files_expire_with_no_agent_there_and_the_sweeper_ends_with_the_last(host, monkeypatch):
    monkeypatch.setattr(lasting_cache, "_SWEEP_S", 0.02)
    host.run("a", os.urandom(SIZE), os.urandom(SIZE))
    old, new = host.kept.iterdir()
    os.utime(old, (1, 1))
    until(lambda: not old.exists())
    assert new.exists()
    os.utime(new, (1, 1))
    until(lambda: not new.exists() and not host.sweepers())


def test_a_new_file_leaves_most_packs_of_small_files_as_they_were(host):
    images = {f"data/{n:03}.png": n.to_bytes(4) * (50 << 10) for n in range(120)}
    before, _ = host.job("a", images)
    after, _ = host.job("b", images | {"accuracy.csv": bytes(250 << 10)})
    assert len(before.snapshot.blobs) > 5
    assert len(set(after.snapshot.blobs) - set(before.snapshot.blobs)) <= 3  # with the manifest
