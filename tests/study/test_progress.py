import contextlib
import os
import pty
import re

import pytest
import toys


def test_a_terminal_shows_trials_rate_time_left_and_the_best(python, monkeypatch):
    script = """
        import time, toys
        from lanista.strategies import Grid

        def objective(candidate, trial):
            time.sleep(0.3)
            return 1 / candidate

        space = lambda choose: choose.int("x", 0, 4)
        toys.search(space, objective, maximize="[b]score", strategy=Grid(), trials=5)
    """
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    screen, terminal = pty.openpty()
    process = python(script, stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):  # how Linux ends a terminal
        while piece := reader.read(4096):
            shown += piece
    assert toys.output_of(process) == ""
    assert re.search(r"[2-4]/5 trials \| 1 failed \| [\d.]+/s \| 0:\d\d left \| best \[b\]score 1", shown.decode())
    assert "5/5 trials" in shown.decode()
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # the cursor is back


@pytest.fixture
def no_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def test_it_is_quiet_elsewhere(capfd, no_terminal):
    toys.search(trials=2)
    assert capfd.readouterr() == ("", "")


def test_it_can_be_asked_for(capfd, no_terminal):
    toys.search(trials=2, progress=True, timeout=float("inf"))
    assert "2/2 trials" in capfd.readouterr().err
