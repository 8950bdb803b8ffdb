import asyncio
import socket

import uvloop

from rota.agent.slots.runners import Runner
from rota.runner.slot_directory import Directory
from rota.wire.slots import Close


def test_a_runner_that_rings_and_exits_with_an_order_unread_is_seen_to_be_gone(tmp_path, monkeypatch):
    directory = Directory(tmp_path)
    monkeypatch.chdir(tmp_path)
    notices = []

    async def watch():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(directory.socket.name)
            listener.listen()
            runner = Runner(directory)
            runner.on_notice = lambda: notices.append(1)
            with listener.accept()[0] as far_end:
                runner.tell(Close(1))
                far_end.send(b"!")
        await asyncio.wait_for(runner.gone.wait(), 5)

    uvloop.run(watch())
    assert notices
