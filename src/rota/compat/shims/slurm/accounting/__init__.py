"""The commands that read Slurm's accounting database. Its accounts are rota's projects."""
