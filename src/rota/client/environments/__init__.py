"""A job's Python packages, on the submitter's side: the files of `--with`, and the environment for `--hosts`.

Only a job that names packages or hosts imports this.
"""
