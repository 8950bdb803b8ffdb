"""The commands of Slurm and Grid Engine, as workflow tools call them and read them."""
