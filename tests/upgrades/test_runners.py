"""What an agent does with runners of other releases than the previous one."""

import json

from rota.model.version import PROTOCOL, VERSION

from support.clusters import alive, gate, pids


def test_an_agent_leaves_a_runner_that_it_cannot_understand_alone_and_says_why(fresh):
    job = fresh.serve().shell(f"echo $$ > pid; {gate()}")
    [task] = pids(fresh.cwd / "pid")
    fresh.kill("agent")
    [path] = fresh.home.glob("nodes/*/runners/*/place.json")
    place = path.read_text()
    path.write_text(
        json.dumps(json.loads(place) | {"protocol": PROTOCOL + 1, "newest_protocol": PROTOCOL + 2})
    )
    said = fresh.rota("agent", status=1).stderr
    assert f"a rota newer than {VERSION} (protocol {PROTOCOL + 2}) runs job {job} here" in said
    assert alive(task)
    path.write_text(place)
    fresh.start_agent()
    (fresh.cwd / "gate").touch()
    fresh.rota("wait", job)
    assert fresh.causes(job) == ["success"]
