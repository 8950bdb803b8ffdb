import os
import shutil

from rota.host.home import Home


def test_a_home_that_is_removed_while_its_agents_are_listed_has_none(tmp_path, monkeypatch):
    home, scandir = Home.locate(tmp_path / "home"), os.scandir
    lock = home.agent_lock("one")
    lock.parent.mkdir(parents=True)
    lock.touch()
    assert home.agent_locks() == [lock]

    def remove_first(path):
        monkeypatch.undo()
        shutil.rmtree(home.path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", remove_first)
    assert home.agent_locks() == []
    assert not home.path.exists()
