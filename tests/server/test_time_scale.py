import pytest

from rota.host import time_scale


@pytest.mark.parametrize(("text", "pause_s", "deadline_s"), [("", 10, 10), ("0.25", 2.5, 10), ("3", 30, 30)])
def test_it_scales_pauses_and_never_shortens_a_deadline(monkeypatch, text, pause_s, deadline_s):
    monkeypatch.setenv("ROTA_TIME_SCALE", text)
    assert (time_scale.pause(10), time_scale.deadline(10)) == (pause_s, deadline_s)


@pytest.mark.parametrize(("command", "text"), [("server", "0"), ("agent", "nan"), ("ls", "quick")])
def test_a_bad_one_is_refused_at_the_start(fresh, command, text):
    said = fresh.rota(command, env={"ROTA_TIME_SCALE": text}, status=2).stderr
    assert f"ROTA_TIME_SCALE must be a number from 0.01 to 100, not '{text}'" in said
