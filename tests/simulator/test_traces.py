import gzip
import json
from pathlib import Path

import pytest

TRACES = Path(__file__).parents[3] / "shared/traces"


def line(number, at, took, cpus, limit=-1, user=1):
    return f"{number} {at} -1 {took} {cpus} -1 -1 {cpus} {limit} -1 1 {user} 1 -1 -1 -1 -1 -1\n"


# The second job must wait for the first, and the third fits beside the first and ends before it.
SMALL = (
    "; MaxProcs: 4\n"
    + line(1, 0, 100, 3, 100)
    + line(2, 1, 500, 4, 50)
    + line(3, 2, 20, 1, 20)
    + line(4, 3, 0, 1)
)


def simulate(fresh, data, *options, **more):
    (fresh.cwd / "trace.swf").write_bytes(data if isinstance(data, bytes) else data.encode())
    return fresh.rota("simulate", "trace.swf", "--json", *options, **more)


@pytest.mark.parametrize(("policy", "waits"), [("fifo", [0, 99, 148]), ("easy", [0, 99, 0])])
def test_a_small_trace_gives_the_waits_worked_out_by_hand(fresh, policy, waits):
    result = json.loads(simulate(fresh, SMALL, "--policy", policy).stdout)
    slowdowns = [(wait + took) / took for wait, took in zip(waits, (100, 50, 20), strict=True)]
    assert (result["jobs"], result["left_out"], result["max_wait_s"]) == (3, 1, max(waits))
    assert result["mean_wait_s"] == pytest.approx(sum(waits) / 3)
    assert result["mean_bounded_slowdown"] == pytest.approx(sum(slowdowns) / 3)
    assert not fresh.home.exists(), "a trace needs no cluster"


@pytest.mark.parametrize("policy", ["fifo", "easy"])
def test_jobs_wait_as_long_for_several_small_nodes_as_for_one_large_one(fresh, policy):
    one = json.loads(simulate(fresh, SMALL, "--policy", policy).stdout)
    four = json.loads(simulate(fresh, SMALL, "--policy", policy, "--nodes", "4").stdout)
    assert (four["jobs"], four["mean_wait_s"]) == (one["jobs"], one["mean_wait_s"])


def test_no_policy_sees_a_run_time_early(fresh):
    def waits(took):
        trace = (
            "; MaxProcs: 4\n"
            + line(1, 0, 100, 3, 100)
            + line(2, 1, 50, 4, 50, 2)
            + line(3, 2, took, 1, 999, 3)
        )
        return json.loads(simulate(fresh, trace).stdout)["max_wait_s"]

    assert waits(1) == waits(999) == 148


def test_a_trace_reads_the_same_however_it_was_saved(fresh):
    header, *jobs = SMALL.splitlines(keepends=True)
    clean = simulate(fresh, SMALL).stdout
    for saved in (
        gzip.compress(SMALL.encode(), mtime=0),
        header + "".join(job.replace("\n", " 2 gpu-node 0.5\n") for job in jobs),
        header + "".join(jobs).replace(" ", ","),
        "\ufeff" + SMALL.lower().replace("\n", "\r\n\r\n"),
        "; Acknowledge: Jos\xe9\n".encode("latin-1")
        + "".join([header, *jobs[::-1]]).replace(" ", "\t").encode(),
    ):
        assert simulate(fresh, saved).stdout == clean


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (SMALL + "5 4 -1 9\n", "line 6 of trace.swf has 4 fields"),
        (line(1, "noon", 1, 1), "field 2 on line 1"),
        (line(1, 0, "1,5", 1), "field 4 on line 1"),
        ("; only a header\n", "holds no job"),
        (gzip.compress(SMALL.encode(), mtime=0)[:-12], "cannot read trace.swf"),
        (gzip.compress(b"1" * 10**7, mtime=0), "usual length"),
    ],
)
def test_a_damaged_trace_is_refused_with_the_place(fresh, data, said):
    assert said in simulate(fresh, data, status=2).stderr


@pytest.mark.slow
@pytest.mark.skipif(
    not TRACES.exists(), reason="the Parallel Workloads Archive's traces are not beside the checkout"
)
class TestKth:
    def result(self, fresh, policy, *options):
        return fresh.json("simulate", TRACES / "KTH-SP2-1996.swf", "--policy", policy, *options)

    def test_easy_is_within_a_hundredth_of_the_published_result(self, fresh):
        result = self.result(fresh, "easy")
        assert result["jobs"] == 28_481
        assert result["mean_wait_s"] == pytest.approx(6_837, rel=0.01)
        assert result["mean_bounded_slowdown"] == pytest.approx(92.6, rel=0.01)

    def test_easy_waits_as_long_on_a_hundred_nodes_of_one_cpu(self, fresh):
        assert self.result(fresh, "easy", "--nodes", "100")["mean_wait_s"] == pytest.approx(6_837, rel=0.03)

    def test_fair_beats_it(self, fresh):
        result = self.result(fresh, "fair")
        assert result["mean_wait_s"] <= 5_300 and result["mean_bounded_slowdown"] <= 50
        assert result["max_wait_s"] < 90 * 3_600

    @pytest.mark.parametrize("change", ["busier", "few users"])
    def test_fair_beats_it_on_a_changed_trace_too(self, fresh, change):
        lines = (TRACES / "KTH-SP2-1996.swf").read_text().splitlines()
        jobs = [text.split() for text in lines if text.strip() and not text.lstrip().startswith(";")]
        for job in jobs:
            if change == "busier":
                job[1] = str(int(job[1]) * 4 // 5)
            else:
                job[11] = str(int(job[11]) % 8)
        trace = "\n".join(map(" ".join, jobs))
        fair, easy = (
            json.loads(simulate(fresh, trace, "--policy", each).stdout) for each in ("fair", "easy")
        )
        assert fair["mean_wait_s"] < easy["mean_wait_s"]
        assert fair["max_wait_s"] < 1.5 * easy["max_wait_s"]
