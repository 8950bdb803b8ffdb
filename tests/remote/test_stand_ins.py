"""A host that has nothing but the agent still gives a script its scheduler's commands."""


def test_a_script_on_a_borrowed_host_asks_about_itself_and_cancels_itself(farm):
    body = "squeue -h -j $SLURM_JOB_ID -o %T; srun echo step; scancel $SLURM_JOB_ID; sleep 60"
    script = farm.script(f"#!/bin/bash -l\n#SBATCH -o /dev/stdout\n{body}", "job.sh")
    job = int(farm.rota("submit", "--hosts", "h1", script).stdout)
    assert farm.client.wait(job).state == "cancelled"
    assert farm.client.output(job).split() == ["RUNNING", "step"]
