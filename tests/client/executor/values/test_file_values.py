import functools
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy
import pytest

import rota
from rota.client.executor.values import shared_values


@pytest.mark.parametrize("size", [0, 100, 500_000])
def test_it_goes_there_and_back_with_its_name_and_mode_and_each_call_has_its_own(cluster, size):
    def grow(given):
        [file] = given["files"]
        subprocess.run(["sh", "-c", 'printf x >> "$0"', file], check=True)
        return {"path": str(file), "files": [file]}

    original = cluster.cwd / "run.tar.sh"
    original.write_bytes(data := os.urandom(size))
    original.chmod(0o750)
    with cluster.executor(max_running=1) as executor:
        given = {"files": [rota.File(original)]}
        ref = executor.put(given)
        futures = [executor.submit(grow, given), executor.submit(grow, given)]
        futures += [executor.submit(functools.partial(grow, ref)) for _ in range(2)]
        original.unlink()
        for future in futures:
            [file] = future.result()["files"]
            assert (file.name, file.suffix, os.stat(file).st_mode & 0o777) == ("run.tar.sh", ".sh", 0o750)
            assert Path(file).read_bytes() == data + b"x"
        assert not os.path.exists(futures[0].result()["path"])
    assert ref.result()["files"][0].read_bytes() == data
    assert file.save(cluster.cwd) == original
    assert (original.read_bytes(), original.stat().st_mode & 0o777) == (data + b"x", 0o750)


def test_a_call_may_return_one_from_a_directory_that_it_then_deletes(cluster):
    def make():
        with tempfile.TemporaryDirectory() as directory:
            file = rota.File(f"{directory}/out.txt")
            Path(file).write_text("early")
            result = rota.File(file.path)
            Path(file).write_text("late")
            return result

    with cluster.executor() as executor:
        assert executor.submit(make).result().read_text() == "late"


def test_it_is_read_once_for_many_calls_and_every_edit_is_noticed(cluster, monkeypatch):
    monkeypatch.setattr(shared_values, "_WORTH_WAITING_BYTES", 0)
    reads = []
    real = shared_values._hash
    monkeypatch.setattr(shared_values, "_hash", lambda source: reads.append(source) or real(source))
    path = cluster.cwd / "table"
    path.write_bytes(bytes(50_000))
    file = rota.File(path)

    def first_byte():
        return executor.submit(lambda given: given.read_bytes()[0], file)

    with cluster.executor() as executor:
        futures = [first_byte() for _ in range(10)]
        assert len(reads) == 1
        path.write_bytes(b"\1" * 50_000)
        futures.append(first_byte())
        mapped = numpy.memmap(path)
        for mapped[0] in (2, 3):
            futures.append(first_byte())
    assert [future.result() for future in futures] == [0] * 10 + [1, 2, 3]


@pytest.mark.slow
def test_a_large_one_is_never_in_memory(cluster):
    code = """
        import os, resource, rota
        def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        with open("large", "wb") as file: file.truncate(80 << 20)
        with rota.Executor(max_running=1) as executor:
            in_worker = executor.submit(lambda: peak()).result()
            before = peak()
            file = executor.submit(lambda given: given, rota.File("large")).result()
            print(os.path.getsize(file) >> 20, peak() - before < 40, executor.submit(peak).result() - in_worker < 40)
        os.unlink("large")
        print(file)
    """
    said, path = cluster.python(code).stdout.splitlines()
    assert said == "80 True True"
    assert not os.path.exists(os.path.dirname(os.path.dirname(path)))


@pytest.mark.parametrize(
    ("path", "error", "words"),
    [("absent", FileNotFoundError, "No such file"), (".", IsADirectoryError, "it is a directory")],
)
def test_what_is_not_a_file_fails_only_its_call(cluster, path, error, words):
    with cluster.executor() as executor:
        for future in (executor.submit(str, [rota.File(path)]), executor.submit(lambda: [rota.File(path)])):
            with pytest.raises(error, match=f"a rota.File cannot be sent: {words}.*{path}"):
                future.result()
        assert executor.submit(abs, -1).result() == 1


def test_files_and_buffers_reach_a_node_that_shares_no_disk(cluster, lab, tmp_path_factory):
    def stamp(file, buffer, path):
        with open(file, "ab") as opened:
            opened.write(path.read_bytes())
        buffer[0] += 1
        return file, pickle.PickleBuffer(buffer), path

    outside = tmp_path_factory.mktemp("outside") / "data.bin"
    outside.write_bytes(bytes(400_000))
    (inside := cluster.cwd / "mark").write_text("!")
    with cluster.executor(hosts="h1") as executor:
        ref = executor.put(rota.File(outside))
        first = executor.submit(stamp, ref, pickle.PickleBuffer(bytearray(100_000)), inside)
    with cluster.executor(hosts="h2") as executor:
        file, buffer, path = executor.submit(lambda given: stamp(*given), first).result()
    assert (file.read_bytes(), buffer[0], path) == (bytes(400_000) + b"!!", 2, inside)
