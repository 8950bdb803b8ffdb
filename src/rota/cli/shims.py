"""`rota shims`."""

import click

from rota.cli.printing import json_option, report


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False))
@click.option("--slurm", is_flag=True, help="Only Slurm's: sbatch, squeue, srun and the rest.")
@click.option("--gridengine", "--sge", is_flag=True, help="Only Grid Engine's: qsub, qstat and the rest.")
@json_option
def shims(directory: str, slurm: bool, gridengine: bool, as_json: bool) -> None:
    """Write stand-ins for the commands of Slurm and Grid Engine.

    With DIR first on PATH, tools that call those commands run their jobs on rota.

    \b
        rota shims ~/rota-bin --slurm
        PATH=~/rota-bin:$PATH nextflow run main.nf -process.executor slurm
    """
    from rota.compat.shims import installation

    written = installation.write(directory, slurm=slurm or not gridengine, gridengine=gridengine or not slurm)
    names = ", ".join(path.name for path in written)
    report(
        list(map(str, written)), f"wrote {names}; put {written[0].parent} first on PATH to use them", as_json
    )
