"""Every option of a job. The groups, and the options in each, come with the most used first.

To add one, give it an entry here and a line in `keywords.py`, and give it a field to be stored in.
"""

from rota.model.options import kinds
from rota.model.options.option import Group, Option

_REQUEST = "policy.request"
_NODES = "policy.constraints"
_CLOUD = "policy.constraints.cloud_options"

# Why `alter` cannot change an option.
_MAKES_TASKS = "it decides which tasks the job has"
_IS_THE_PROGRAM = "it is part of what the job runs"
_TAKES_FILES = "the job's files were settled when it was submitted"
_CHOOSES_HOSTS = "the job's SSH hosts were chosen when it was submitted"
_RENEWED = "`rota renew` replaces a job's credential"
_TELLS = "whom to tell was checked when the job was submitted"

# Why an Executor refuses an option.
_CALLS_ARE_TASKS = "each call is a task, so use `map`"
_CALLS_HAVE_NO_STREAMS = "a call takes arguments and returns a result"
_CALLS_DO_NOT_EXIT = "a call has no exit code; `retries` runs one again that raises"
_CALLS_ARE_ONE_PROCESS = "a call is one process; `Client.submit` takes a command that runs as several"
_CALLS_HAVE_NO_SCRIPT = "calls have no script"

_RESOURCES = [
    Option("cpus", kinds.NUMBER, "CPUs for each task; one by default.", f"{_REQUEST}.cpus"),
    Option("mem", kinds.SIZE, "Memory for each task, like 512M or 4G.", f"{_REQUEST}.memory_bytes"),
    Option(
        "time",
        kinds.DURATION,
        "Time limit of each attempt, like 90m or 1:30:00.",
        f"{_REQUEST}.time_s",
        live=True,
    ),
    Option("gpus", kinds.GPUS, "GPUs for each task, or a part of one, like 0.25.", f"{_REQUEST}.gpus"),
    Option(
        "gpu_mem",
        kinds.SIZE,
        "GPU memory for each task; with --gpus, on each GPU.",
        f"{_REQUEST}.gpu_memory_bytes",
    ),
    Option("disk", kinds.SIZE, "Scratch disk for each task, at $TMPDIR, like 50G.", f"{_REQUEST}.disk_bytes"),
    Option("exclusive", kinds.SWITCH, "Give each task a whole node.", f"{_NODES}.exclusive"),
    Option(
        "nodes",
        kinds.NODE_COUNT,
        "Give each task this many nodes at once. --cpus, --mem, --gpus and --disk are then for each node.",
        f"{_REQUEST}.nodes",
        fixed=_IS_THE_PROGRAM,
        not_for_calls=_CALLS_ARE_ONE_PROCESS,
    ),
    Option(
        "ranks",
        kinds.NUMBER,
        "Start this many copies of the command on each node, with RANK and WORLD_SIZE.",
        "spec.program.ranks",
        fixed=_IS_THE_PROGRAM,
        not_for_calls=_CALLS_ARE_ONE_PROCESS,
    ),
]
_MANY_TASKS = [
    Option(
        "array",
        kinds.ARRAY,
        "A task for each number, like 1-100:2,200. {} is the number.",
        "spec.program.array",
        fixed=_MAKES_TASKS,
        not_for_calls=_CALLS_ARE_TASKS,
    ),
    Option(
        "grid",
        kinds.GRID,
        "A task for each combination of such values, like lr=0.1,0.01 or seed=1..20. {NAME} is one. May be repeated.",
        "spec.program.grid",
        fixed=_MAKES_TASKS,
        not_for_calls=_CALLS_ARE_TASKS,
    ),
    Option(
        "each",
        kinds.file("FILE"),
        "A task for each line (- is stdin). {} is the line.",
        fixed=_MAKES_TASKS,
        not_for_calls=_CALLS_ARE_TASKS,
    ),
    Option(
        "params",
        kinds.file("FILE[:SHEET]"),
        "A task for each row of a CSV file, spreadsheet or JSON list. {column} is its value.",
        fixed=_MAKES_TASKS,
        not_for_calls=_CALLS_ARE_TASKS,
    ),
    Option("max_running", kinds.NUMBER, "Run at most this many tasks at once.", "policy.max_running"),
    Option("per_host", kinds.NUMBER, "Run at most this many tasks on one host.", f"{_NODES}.per_host"),
]
_SCHEDULING = [
    Option("name", kinds.text("NAME"), "A name to refer to the job by.", "name", live=True),
    Option("queue", kinds.text("NAME"), "The queue to run in.", "policy.queue"),
    Option(
        "project",
        kinds.text("NAME"),
        "The project to charge.",
        "policy.project",
        fixed="what it has used is on that project's record",
    ),
    Option(
        "after",
        kinds.JOBS,
        "Start when JOB or JOB.TASK has succeeded; :failure and :any also work. "
        "With JOB:each, each task waits for the one with its number. May be repeated.",
        fixed="it also decides which files the job starts with",
    ),
    Option(
        "begin",
        kinds.BEGIN,
        "Start no sooner than this, like 22:00, 2h or 2027-01-05T10:00.",
        "policy.begin_at",
    ),
    Option(
        "hold",
        kinds.SWITCH,
        "Start nothing until `rota release`.",
        fixed="`rota hold` and `rota release` do that",
    ),
    Option("priority", kinds.NUMBER, "Higher goes first among its owner's jobs.", "policy.priority"),
    Option("urgent", kinds.SWITCH, "Go ahead of everyone's jobs. For admins.", "policy.urgent"),
    Option(
        "preemptible",
        kinds.SWITCH,
        "Use idle capacity, also beyond your limits, and stop and wait again when another job needs it.",
        f"{_REQUEST}.preemptible",
    ),
    Option(
        "alone",
        kinds.SWITCH,
        "Let no other job run meanwhile, if the queue allows that.",
        "policy.alone",
        fixed="such jobs take turns in the order of their submission",
    ),
]
_ENDINGS = [
    Option("retries", kinds.NUMBER, "Try a failed task again, with back-off.", "policy.retries", live=True),
    Option(
        "rerun",
        kinds.YES_OR_NO,
        "Run a task again if its node is lost, as by default; or fail it.",
        "policy.rerun",
        live=True,
    ),
    Option(
        "warn",
        kinds.WARNING,
        "Send a signal, USR1 by default, this long before a time limit, a preemption, a drain or a machine's end.",
        "spec.warning",
        not_for_calls="the signal would end the worker, which runs other calls too",
    ),
    Option(
        "grace",
        kinds.DURATION_OR_ZERO,
        "How long a task has to end after SIGTERM, before it is killed.",
        "spec.grace_s",
        live=True,
    ),
    Option(
        "resume",
        kinds.NUMBER,
        "Let a task that reaches its time limit go on in a new attempt, up to this many times.",
        "policy.resume",
        live=True,
    ),
    Option(
        "max_mem",
        kinds.SIZE,
        "Run a task that runs out of memory again with twice as much, up to this.",
        "policy.max_memory_bytes",
        live=True,
    ),
    Option(
        "requeue_exit",
        kinds.EXIT_CODES,
        "Queue a task again, spending no retry, if it exits with one of these, like 75,80-85.",
        "policy.again_on",
        live=True,
        not_for_calls=_CALLS_DO_NOT_EXIT,
    ),
    Option(
        "requeue_exit_hold",
        kinds.EXIT_CODES,
        "The same, and hold the job until `rota release`.",
        "policy.hold_on",
        live=True,
        not_for_calls=_CALLS_DO_NOT_EXIT,
    ),
]
_INPUT_AND_OUTPUT = [
    Option(
        "stdout",
        kinds.text("PATTERN"),
        "Write output to files, like logs/{job}.{task}.out.",
        "spec.program.stdout",
        fixed=_IS_THE_PROGRAM,
        not_for_calls=_CALLS_HAVE_NO_STREAMS,
    ),
    Option(
        "stderr",
        kinds.text("PATTERN"),
        "The same for errors; it may be the same pattern.",
        "spec.program.stderr",
        fixed=_IS_THE_PROGRAM,
        not_for_calls=_CALLS_HAVE_NO_STREAMS,
    ),
    Option(
        "stdin",
        kinds.file("FILE"),
        "Feed a copy of this file to every task.",
        fixed=_IS_THE_PROGRAM,
        not_for_calls=_CALLS_HAVE_NO_STREAMS,
    ),
    Option(
        "script",
        kinds.file("FILE"),
        "Run a copy of this script. The command is then its arguments.",
        fixed="`rota retry` takes the script as it is now",
        not_for_calls=_CALLS_HAVE_NO_SCRIPT,
        python_only=True,
    ),
    Option(
        "dialect",
        kinds.DIALECT,
        "Whose directives to read, if not those that the script has.",
        fixed=_IS_THE_PROGRAM,
        not_for_calls=_CALLS_HAVE_NO_SCRIPT,
        not_in_scripts="it is for the command line",
    ),
]
_NOTIFICATIONS = [
    Option(
        "notify",
        kinds.URLS,
        "Send a message when the job ends, to a URL of Apprise like ntfys://TOPIC; or none. May be repeated.",
        "spec.notify",
        fixed=_TELLS,
    ),
    Option(
        "mail", kinds.ADDRESSES, "Send it by mail, where the cluster has that.", "spec.mail", fixed=_TELLS
    ),
    Option(
        "notify_on",
        kinds.NOTIFY_ON,
        "When to send one: begin, end or failure. By default, at the end.",
        "policy.notify_on",
        fixed=_TELLS,
    ),
]

_ENVIRONMENT = [
    Option(
        "env",
        kinds.VARIABLES,
        "Set a variable; {} and {column} work here. May be repeated.",
        "spec.env_overrides",
        fixed=_IS_THE_PROGRAM,
    ),
    Option(
        "packages",
        kinds.texts("PACKAGE"),
        "Run in a Python environment that has this: a package, a requirements or lock file, or a project.",
        fixed=_IS_THE_PROGRAM,
        spelt="--with",
    ),
    Option(
        "container",
        kinds.CONTAINER,
        "Run in this image, with the node's Apptainer or Podman: a name like python:3.12, or a SIF file.",
        "spec.container",
        fixed=_IS_THE_PROGRAM,
    ),
    Option("cwd", kinds.file("DIRECTORY"), "Start in this directory.", fixed=_TAKES_FILES, python_only=True),
    Option("nice", kinds.NUMBER, "Run at this niceness, from 0 to 19.", "spec.nice"),
]
_PLACEMENT = [
    Option("node", kinds.NODES, "Use only these nodes, like 'ws[01-09]' or 'gpu*'.", f"{_NODES}.nodes"),
    Option(
        "exclude", kinds.EXCLUDED, "Avoid these nodes, or leave these out of --hosts.", f"{_NODES}.avoided"
    ),
    Option("label", kinds.LABELS, "Use only nodes with this label.", f"{_NODES}.labels"),
    Option(
        "arch",
        kinds.ARCH,
        "Use only nodes of this architecture, like x86_64 or aarch64.",
        fixed="it is a label, so change it with --label arch=NAME",
    ),
    Option("pool", kinds.text("NAME"), "Use only this pool's machines.", f"{_NODES}.pool"),
    Option(
        "on",
        kinds.ENGINE,
        "Run on an engine with no set-up, like slurm or slurm:partition=gpu,account=x.",
        fixed="it makes a pool for the job; --pool moves the job to another",
    ),
    Option(
        "cpus_on",
        kinds.CPUS_BY_NODE,
        "The CPUs to use on each node, as a dict by pattern.",
        f"{_NODES}.cpus_on",
        fixed="an Executor's `use` changes the CPUs on a node",
        python_only=True,
    ),
]
_FILES = [
    Option(
        "snapshot",
        kinds.YES_OR_NO,
        "Run in a copy of this directory everywhere, or only on nodes that have the directory itself.",
        fixed=_TAKES_FILES,
    ),
    Option("send", kinds.PATHS, "Add this to the snapshot.", "spec.send", fixed=_TAKES_FILES),
    Option("collect", kinds.texts("GLOB"), "Bring back only these of the files written.", "spec.collect"),
    Option(
        "keep_files",
        kinds.SWITCH,
        "Leave what tasks write on nodes that allow it.",
        f"{_NODES}.keeps_files",
        fixed=_TAKES_FILES,
    ),
]
_SSH_HOSTS = [
    Option("hosts", kinds.HOSTS, "Run on SSH hosts: a pattern, @FILE or '!COMMAND'.", fixed=_CHOOSES_HOSTS),
    Option("max_hosts", kinds.NUMBER, "Use at most this many, least loaded first.", fixed=_CHOOSES_HOSTS),
    Option(
        "max_load",
        kinds.LOAD,
        "Spare a host while other programs use more CPUs than this.",
        fixed=_CHOOSES_HOSTS,
    ),
    Option(
        "min_free_mem",
        kinds.SIZE,
        "Spare a host while it has less memory free than this.",
        fixed=_CHOOSES_HOSTS,
    ),
]
CLOUDS = [
    Option(
        "image",
        kinds.IMAGES,
        "Run on a cloud machine with this disk image. For a container image, see --container.",
        f"{_CLOUD}.images",
    ),
    Option(
        "instance_type",
        kinds.INSTANCE_TYPES,
        "Boot this type, not the cheapest that fits.",
        f"{_CLOUD}.instance_types",
    ),
    Option("network", kinds.text("NAME"), "Run on a cloud machine in this network.", f"{_CLOUD}.network"),
    Option("cloud", kinds.POOLS, "Use only these clouds.", f"{_CLOUD}.clouds"),
    Option("max_price", kinds.MONEY, "Boot spot machines, for at most this an hour.", f"{_CLOUD}.max_price"),
    Option(
        "keep_alive",
        kinds.DURATION_OR_ZERO,
        "How long a cloud machine stays after the job.",
        f"{_CLOUD}.keep_alive_s",
    ),
]
CREDENTIAL = [
    Option(
        "credential",
        kinds.file("FILE"),
        "Give tasks a copy of this X.509 proxy or token, kept fresh, at $ROTA_CREDENTIAL.",
        fixed=_RENEWED,
    ),
    Option(
        "renew",
        kinds.COMMAND,
        "Run this here, as you, before the credential expires.",
        fixed=_RENEWED,
        not_in_scripts="reading a script runs no command, so give it on the command line",
    ),
    Option(
        "credential_lifetime", kinds.DURATION, "How long it lasts, if the file does not say.", fixed=_RENEWED
    ),
]

GROUPS = [
    Group("Resources", _RESOURCES),
    Group("Many tasks", _MANY_TASKS, with_terminal=False),
    Group("Name and order", _SCHEDULING),
    Group("Failures and time limits", _ENDINGS, with_terminal=False),
    Group("Input and output", _INPUT_AND_OUTPUT, with_terminal=False),
    Group("Notifications", _NOTIFICATIONS, with_terminal=False),
    Group("Environment", _ENVIRONMENT),
    Group("Nodes", _PLACEMENT),
    Group("Files", _FILES),
    Group("SSH hosts", _SSH_HOSTS),
    Group("Clouds", CLOUDS),
    Group("Credential", CREDENTIAL),
]
OPTIONS = {option.name: option for group in GROUPS for option in group.options}
