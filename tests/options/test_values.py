"""Values as people first guess them."""

import pytest

import rota
from rota.client.submit import drafts, script_directives


def submission(**options):
    return drafts.of_calls(options).submission


def test_labels_may_be_a_dict():
    assert submission(label={"room": "a1"}).policy.constraints.labels == ("room=a1",)


@pytest.mark.parametrize("option", ["node", "exclude", "packages", "collect", "cloud"])
def test_a_dict_for_a_list_is_refused_and_does_not_lose_its_values(option):
    with pytest.raises(rota.UsageError, match="is a dict"):
        submission(**{option: {"numpy": "2.0"}})


@pytest.mark.parametrize("env", [{"A": "1"}, ["A=1"], "A=1"])
def test_variables_may_be_written_as_on_the_command_line(env):
    assert submission(env=env).spec.env_overrides == {"A": "1"}


def test_a_mistyped_keyword_gets_the_one_that_was_meant():
    with pytest.raises(TypeError, match="did you mean 'retries'"):
        submission(retrys=1)


def test_a_line_may_end_its_list_of_jobs_with_a_comma_and_a_colon_is_warned_of(tmp_path):
    (script := tmp_path / "job.sh").write_text("#!/bin/sh\n#ROTA --after 2,\n#ROTA: --time 5s\ntrue\n")
    made = script_directives.draft([], {"script": script})
    assert [awaited.job for awaited in made.after] == ["2"]
    assert made.meaning.notes == ["job.sh, line 3 is ignored: #ROTA is followed by a colon"]


@pytest.mark.parametrize(
    ("option", "value", "hint"),
    [
        ("mem", "4", "write 4M or 4G"),
        ("mem", 0, "write it like 512M or 4G"),
        ("mem", 2 << 30, "write 2147483648B"),
        ("time", "0", "write it like 45s"),
        ("gpus", "many", "write it like 2"),
    ],
)
def test_a_bad_value_names_its_option_and_gets_a_hint_that_works(cluster, option, value, hint):
    job = cluster.shell("true", hold=True)
    for command in (["submit", f"--{option}", value, "--", "true"], ["alter", job, f"--{option}", value]):
        said = cluster.rota(*command, status=2).stderr
        assert f"rota: --{option}: " in said and hint in said
