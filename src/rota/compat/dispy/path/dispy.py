"""Makes `import dispy` give `rota.dispy`, in a process that has this directory on its path."""

import sys

import rota.dispy

sys.modules.update({"dispy": rota.dispy, "dispy.config": rota.dispy.config, "dispy.httpd": rota.dispy.httpd})
