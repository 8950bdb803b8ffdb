import os
import subprocess
import sys

import numpy
import pytest

from rota.client.pickling import serialize
from rota.inside import arrays, paths, stored
from rota.runner.limits import memory

GRID = numpy.arange(120_000.0).reshape(300, 400)
KINDS = {
    "plain": GRID,
    "fortran": numpy.asfortranarray(GRID),
    "strided": GRID[::2, ::-1],
    "permuted": GRID.reshape(30, 10, 400).transpose(1, 0, 2),
    "times": GRID.astype("i8").astype("M8[s]").T,
    "records": GRID.astype("f8,u1"),
    "odd": numpy.ones(20_001, "u1"),
    "big-endian": GRID.astype(">f8"),
    "read-only": numpy.frombuffer(GRID.tobytes()),
}


def is_mapped(array):
    address = array.__array_interface__["data"][0]
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "/blobs/" in line]
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def described(array):
    return array.dtype, array.shape, array.flags.writeable, array.flags.aligned, array.flags.f_contiguous


def stored_file(path, value):
    path.write_bytes(b"".join(serialize.dumps(value)))
    return path.open("rb")


def test_arrays_of_every_layout_are_mapped_and_come_back_as_they_were(cluster):
    def look(given):
        return {name: (is_mapped(array), described(array), array) for name, [array] in given.items()}

    with cluster.executor() as executor:
        seen = executor.submit(look, {name: [array] for name, array in KINDS.items()}).result()
    for name, array in KINDS.items():
        was_mapped, in_call, returned = seen[name]
        assert was_mapped, name
        assert in_call == described(returned) == described(array), name
        assert numpy.array_equal(returned, array), name


@pytest.mark.parametrize("size", [3_000, 300_000])
def test_each_call_gets_an_array_as_it_was_at_submit_and_changes_only_its_own(cluster, size):
    def spoil(array):
        array[-1] += 100
        return array[0], array[-1]

    array = numpy.zeros(size)
    futures = []
    with cluster.executor(max_running=1) as executor:
        for number in (1, 1, 1, 2, 1):
            array[0] = number
            futures.append(executor.submit(spoil, array))
            array[0] = -1
        array.resize(1)  # which numpy refuses while anything else refers to it
    assert [future.result() for future in futures] == [(1, 100), (1, 100), (1, 100), (2, 100), (1, 100)]


def test_a_global_array_is_mapped_and_its_changes_are_noticed(cluster):
    code = """
        import numpy, rota
        TABLE = numpy.zeros(100_000)
        def look(): return TABLE[7], TABLE.flags.writeable, "/blobs/" in open("/proc/self/maps").read()
        with rota.Executor(max_running=1) as executor:
            for TABLE[7] in (1, 2, 1):
                print(*executor.submit(look).result())
    """
    assert cluster.python(code).stdout.splitlines() == ["1.0 True True", "2.0 True True", "1.0 True True"]


def test_many_mapped_values_take_no_descriptors_and_only_so_many_maps(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_MAPS", 40)
    (tmp_path / "blobs").mkdir()
    with stored_file(tmp_path / "blobs/value", GRID[:20]) as file:
        descriptors = len(os.listdir("/proc/self/fd"))
        loaded = [(file.seek(0), stored.mapped(file).load())[1] for _ in range(60)]
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert 0 < sum(map(is_mapped, loaded)) <= 40
    assert all(numpy.array_equal(array, GRID[:20]) and array.flags.writeable for array in loaded)
    del loaded
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


def test_paths_are_rewritten_beside_an_array_and_never_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "copy", paths.Copy("/no/project", "/no/copy", True))
    text = numpy.frombuffer(b"/no/project/data" * 2_000, "u1")
    with stored_file(tmp_path / "value", ["/no/project/data", text]) as file:
        contents = stored.mapped(file)
        path, array = contents._replace(pickled=paths.into_copy(file, contents.pickle_bytes)).load()
    assert (path, array.tobytes()) == ("/no/copy/data", text.tobytes())


@pytest.mark.slow
def test_a_large_array_counts_against_no_calls_memory(enforced):
    def read(array):
        import time

        total = array.sum()
        time.sleep(0.1)  # for the runner to look
        return total, memory.of_processes([os.getpid()])

    array = numpy.ones(150 << 17)
    with enforced.executor(mem="120M") as executor:
        total, used_bytes = executor.submit(read, array).result()
    assert total == len(array)
    assert used_bytes < 120 << 20


def test_memory_that_slots_share_on_a_tmpfs_is_divided_between_them():
    code = "import mmap, signal; m = mmap.mmap(0, 0, mmap.MAP_PRIVATE); m.find(b'x'); print(flush=True); signal.pause()"
    with open(os.memfd_create("blob"), "r+b") as blob:
        blob.write(bytes(40 << 20))
        blob.flush()
        readers = [
            subprocess.Popen([sys.executable, "-S", "-c", code], stdin=blob, stdout=subprocess.PIPE)
            for _ in range(4)
        ]
    try:
        assert [reader.stdout.readline() for reader in readers] == [b"\n"] * 4
        assert 40 << 20 < sum(memory.of_processes([reader.pid]) for reader in readers) < 80 << 20
    finally:
        for reader in readers:
            reader.kill()
            reader.communicate()
