import os
import signal

import psutil
import pytest

LOCAL = ("--platform=local", "--processes=3")
TRAIN = ("--", "train", "--config=demo", "--workdir=run")


def test_processes_share_a_coordinator_and_get_every_word_intact(lab):
    result = lab.run(*LOCAL, "--env=NOTE=a 'b' $c=d", *TRAIN, *lab.awkward)
    assert result == {"em": 50.0, "attempt": 0}
    starts = lab.starts()
    assert [start["argv"] for start in starts] == [[*TRAIN[1:], *lab.awkward]] * 3
    assert [start["env"]["MHR_PROCESS_ID"] for start in starts] == ["0", "1", "2"]
    assert {start["env"]["MHR_PROCESS_COUNT"] for start in starts} == {"3"}
    assert {start["env"]["NOTE"] for start in starts} == {"a 'b' $c=d"}
    (coordinator,) = {start["env"]["MHR_COORDINATOR"] for start in starts}
    assert coordinator.startswith("127.0.0.1:")


def test_one_process_is_not_distributed(lab):
    lab.run("--platform=local", "--processes=1", *TRAIN)
    assert [start["env"] for start in lab.starts()] == [{}]


def test_when_one_dies_the_others_are_stopped_even_if_they_hang(lab):
    assert "exit code 137" in lab.run(*LOCAL, *TRAIN, plan="hang,die,wait", code=1)
    assert not any(psutil.pid_exists(start["pid"]) for start in lab.starts())


@pytest.mark.parametrize("code", [1, 2, 75])
def test_the_first_exit_code_is_the_launchers(lab, code):
    lab.run(*LOCAL, *TRAIN, plan=f"wait,{code},wait", code=code)


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_sigterm_and_ctrl_c_let_every_worker_save(lab, send, number):
    launcher = lab.start(*LOCAL, *TRAIN, plan="wait")
    lab.wait_for_starts(3)
    send(launcher.pid, number)
    assert "resumes" in lab.finish(launcher, 75)
    assert lab.saves() == 3
