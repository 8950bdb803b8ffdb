"""A host that has nothing but the agent still gives a script its scheduler's commands."""


def test_a_script_on_an_ssh_host_asks_about_itself_and_cancels_itself(fresh, lab):
    fresh.cwd = fresh.cwd / "project"
    fresh.cwd.mkdir()
    body = "squeue -h -j $SLURM_JOB_ID -o %T; srun echo step; scancel $SLURM_JOB_ID; sleep 60"
    script = fresh.script(f"#!/bin/bash -l\n#SBATCH -o /dev/stdout\n{body}", "job.sh")
    job = int(fresh.rota("submit", "--hosts", "h1", script).stdout)
    assert fresh.client.wait(job).state == "cancelled"
    assert fresh.client.output(job).split() == ["RUNNING", "step"]
