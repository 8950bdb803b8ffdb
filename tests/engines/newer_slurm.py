"""The labs of `slurm`, with Debian 13's version."""

from engines import debian13, slurm


def unavailable():
    return debian13.unavailable("slurmdbd") or slurm.unavailable()


class Lab(slurm.Lab):
    _CGROUPS = "CgroupPlugin=disabled\n"  # or slurmd would ask systemd for a scope

    def _start(self):
        debian13.mount(self.box, "slurm-client", "slurmctld", "slurmd", "slurmdbd")
        # Slurm reads every plug-in that it finds, so the older ones must not show through.
        self.box.shell("cd /run/mounts/newer; mount --bind lib/*/slurm-wlm /usr/lib/*/slurm-wlm")
        super()._start()


class Site(Lab, slurm.Site):
    pass
