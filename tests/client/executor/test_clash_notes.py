"""An Executor tells of each clash of file names, and only once."""

import os

from rota.client.files.fetching import ToldClashes
from rota.model.files.deliveries import Fetched

from support.clusters import gate


def test_a_clash_is_told_at_once_and_not_again_at_the_end(cluster, capsys, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    both_run = f"{gate(outside / 'a')}; {gate(outside / 'b')}"
    with cluster.executor(snapshot=True) as executor:
        codes = [f"touch {outside / name}; {both_run}; echo {name} > out" for name in "ab"]
        assert list(executor.map(os.system, codes)) == [0, 0]
        assert capsys.readouterr().err.count("out as out.") == 1
    at_the_end = capsys.readouterr().err
    assert "fetched 2 files" in at_the_end
    assert "out as out." not in at_the_end


def test_what_was_not_told_at_once_is_left_for_the_end(capsys):
    told = ToldClashes()
    told.tell(Fetched(kept=[("a", "a.1")], identical=["same"]))
    told.tell(Fetched(kept=[("a", "a.2")]))
    told.tell(Fetched(renamed=[("b", "b.3")], identical=["same"]))
    said = capsys.readouterr().err
    assert [said.count(words) for words in ("a as a.1", "a.2", "b as b.3", "the same same")] == [1, 0, 1, 1]
    whole = Fetched(written=4, kept=[("a", "a.1"), ("a", "a.2")], renamed=[("b", "b.3")], identical=["same"])
    assert told.leave_out(whole) == Fetched(written=4, kept=[("a", "a.2")])
