"""Keeps what this version stores and says, for later versions to open.

As root, in tests/, run `python -m formats.record NAME`.
What has been recorded is never changed. The cluster runs in a box, so that it holds nothing of this machine.
"""

import shutil
import sys
import tarfile
from pathlib import Path

import msgspec
from msgspec import inspect

from rota.model import dashboard_views, views
from rota.model.jobs import submissions
from rota.wire import api, calls, consoles, slots

from engines.box import Box

_SESSION = """
mkdir /run/work; cd /run/work; export ROTA_HOME=/run/home HOME=/run/work
python="env -u _ -u OLDPWD {python}"; rota="$python -m rota"
$rota server 2> /dev/null & server=$!; until [ -e /run/home/rota.db ]; do sleep 0.1; done
$rota agent --name lab --no-cgroups 2> /dev/null & agent=$!; until $rota nodes | grep -q up; do sleep 0.1; done
$rota queues add long --max-time 2h; $rota users add ada --weight 2 --max-cpus 8
$rota run --name sweep --array 1-3 -- sh -c 'echo out$ROTA_TASK; [ $ROTA_TASK != 2 ]' || true
$python -c "
import sys, rota, rota.client.executor.executor, rota.client.executor.session
sys.executable, path, sys.path = 'python3', sys.path, []
executor = rota.Executor(name='calls'); sys.path = path
with executor: list(executor.map(abs, [-1, -2, -3]))"
printf '#SBATCH -J script -t 5 -H\\necho kept\\n' | $rota submit
$rota submit --name running -- sh -c 'echo before; until [ -e gate ]; do sleep 0.1; done; echo after'
until $rota logs running | grep -q before; do sleep 0.1; done
kill $server; wait $server; kill -9 $agent; touch gate; sleep 2
cp -a /run/home {kept}
"""


def example(kind):
    """A value with every field set."""
    match kind:
        case inspect.StructType(cls=cls, fields=fields):
            return cls(**{field.name: example(field.type) for field in fields})
        case inspect.UnionType(types=types):
            return example(next(each for each in types if not isinstance(each, inspect.NoneType)))
        case inspect.TupleType(item_types=types):
            return tuple(map(example, types))
        case inspect.DictType(key_type=key, value_type=value):
            return {example(key): example(value)}
        case inspect.CollectionType(item_type=item):
            return [example(item)]
        case inspect.EnumType(cls=choices) | inspect.LiteralType(values=choices):
            return next(iter(choices))
    return {"Int": 1, "Float": 1.5, "Bool": True, "Bytes": b"1"}.get(
        type(kind).__name__.removesuffix("Type"), "text"
    )


def messages():
    for module in (api, calls, consoles, slots, views, dashboard_views, submissions):
        for name, kind in vars(module).items():
            if (
                isinstance(kind, msgspec.StructMeta)
                and kind.__module__ == module.__name__
                and kind.__struct_fields__
            ):
                yield f"{module.__name__}.{name}", msgspec.to_builtins(example(inspect.type_info(kind)))


def is_kept(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if member.name.endswith((".lock", "log", ".port")) else member


if __name__ == "__main__":
    (target := Path(__file__).with_name(sys.argv[1])).mkdir()
    lines = (msgspec.json.encode(message) + b"\n" for message in messages())
    (target / "messages.jsonl").write_bytes(b"".join(lines))
    with Box("lab") as box:
        box.shell(_SESSION.format(python=sys.executable, kept=(kept := box.home("root") / "kept")))
        for spare in [
            path.parent for path in kept.glob("nodes/*/*/*/socket") if not path.with_name("journal").exists()
        ]:
            shutil.rmtree(spare)
        with tarfile.open(target / "home.tar.xz", "w:xz") as archive:
            archive.add(kept, "home", filter=is_kept)
