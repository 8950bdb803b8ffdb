"""`--exclude`, for the cluster's nodes and for SSH hosts."""

import pytest

import rota
from rota.client.submit import drafts, script_directives


def submission(**options):
    return drafts.of_calls(options).submission


def test_without_hosts_it_names_nodes_to_avoid():
    assert submission(exclude=["ws[1-2]", "gpu*,big"]).policy.constraints.avoided == (
        "ws1",
        "ws2",
        "gpu*",
        "big",
    )


def test_with_hosts_it_leaves_some_out_and_may_be_a_file(tmp_path):
    (tmp_path / "bad").write_text("ws2\n")
    made = submission(hosts="ws[1-3]", exclude=f"@{tmp_path}/bad")
    assert made.spec.ssh_hosts.hosts == ("ws1", "ws3")
    assert made.policy.constraints.avoided == ()


@pytest.mark.parametrize("value", ["@bad", "./bad", "!echo ws1"])
def test_a_list_of_hosts_is_not_taken_for_the_name_of_a_node(value):
    with pytest.raises(rota.UsageError, match="only --hosts are listed"):
        submission(exclude=value)


def test_a_job_cannot_avoid_every_node_and_can_be_freed(cluster):
    client = cluster.client
    job = client.submit(["true"], exclude="elsewhere", hold=True)
    with pytest.raises(rota.RefusedError, match=r"there is no node other than \*"):
        client.alter(job, exclude="*")
    assert client.show(job).options["exclude"] == ["elsewhere"]
    cluster.rota("alter", job.id, "--any-node")
    assert "exclude" not in client.show(job).options
    client.cancel(job)


def test_spaces_separate_names_too():
    assert submission(exclude="a b, c").policy.constraints.avoided == ("a", "b", "c")


def test_a_name_that_no_node_has_is_told(cluster):
    assert "matches none of the nodes" in cluster.rota("run", "--exclude", "mistyped", "--", "true").stderr


@pytest.mark.parametrize(
    ("lines", "given"),
    [
        ("#SBATCH -x ws1", {"hosts": "ws[1-3]", "exclude": "ws2"}),
        ("#SBATCH -x ws1\n#ROTA --exclude ws2", {"hosts": "ws[1-3]"}),
        ("#SBATCH -x ws1\n#ROTA --exclude ws2 --hosts ws[1-4]", {"exclude": "ws4"}),
    ],
)
def test_with_hosts_all_exclusions_add_up(tmp_path, lines, given):
    (script := tmp_path / "job.sh").write_text(f"#!/bin/sh\n{lines}\ntrue\n")
    made = script_directives.draft([], {"script": script, **given})
    assert made.submission.spec.ssh_hosts.hosts == ("ws3",)
