"""What `tapeline attach` says on any Python, and why a process cannot be reached."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from attach_support import job, started
from support import refusal

from tapeline import permission

WAITING = "ready()\nwhile going: time.sleep(0.01)"
TRACE = 1 << 19


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="needs an older Python")
@pytest.mark.parametrize("is_renamed", [False, True])
def test_an_older_python_is_left_alone(is_renamed):
    python = shutil.copy(sys.executable, "./python") if is_renamed else sys.executable
    with job(WAITING, [python], env={"PYTHONHOME": sys.base_prefix}) as old:
        said = refusal("attach", old.pid)
        assert old.ask("'tapeline' in sys.modules") is False
    assert "Python {}.{}, and attaching needs 3.14".format(*sys.version_info) in said
    assert f"`tapeline where --pid {old.pid}`" in said
    assert "`tapeline run --paused`" in said
    assert not list(Path().glob("*.tape"))


def test_what_is_no_python_job():
    with started("sleep", "600") as other:
        assert "is no Python, and has started none" in refusal("attach", other.pid)
    assert f"There is no process {other.pid}." in refusal("attach", other.pid)
    assert "There is no process 0." in refusal("attach", 0)
    with job(WAITING) as python:
        thread = python.ask("threading.get_native_id()")
        assert f"Give its process, which is {python.pid}." in refusal("attach", thread)


@pytest.mark.parametrize("time", ["0s", "ten", "-1", "1e9", "nan", "5 weeks", "1001h", ""])
def test_a_time_that_is_none(time):
    with started("sleep", "600") as other:
        assert "--for takes a time such as" in refusal("attach", other.pid, f"--for={time}")


def test_only_a_tape_is_written():
    with started("sleep", "600") as other:
        assert "`tapeline export` makes t.json" in refusal("attach", other.pid, "-o", "t.json")


@pytest.fixture
def why(tmp_path, monkeypatch):
    """The reason, on a machine that is made up."""
    monkeypatch.setattr(permission, "_PROC", tmp_path)

    def ask(scope=None, user=1000, owner=1000, rights=0, container=False, own="", other=""):
        for name, uid, more in (
            ("self", user, f"CapEff:\t{rights:016x}\n{own}"),
            ("7", owner, other),
        ):
            (tmp_path / name / "root").mkdir(parents=True)
            ids = f"\t{uid}" * 4
            (tmp_path / name / "status").write_text(f"Uid:{ids}\nGid:{ids}\n{more}\n")
        if container:
            (tmp_path / "self/root/.dockerenv").touch()
        if scope is not None:
            (tmp_path / "sys/kernel/yama").mkdir(parents=True)
            (tmp_path / "sys/kernel/yama/ptrace_scope").write_text(f"{scope}\n")
        return permission.why_not_permitted(7)

    return ask


@pytest.mark.parametrize(
    ("machine", "cause", "remedy"),
    [
        ({"owner": 0}, "belongs to the user root", "Run this as root, or else run this with sudo"),
        ({"owner": 54321, "scope": 1}, "belongs to the user 54321", "sudo"),
        ({"scope": 1}, "ptrace_scope is 1", "sudo sysctl kernel.yama.ptrace_scope=0"),
        ({"scope": 2}, "ptrace_scope is 2", "sudo"),
        ({"scope": 3, "user": 0, "rights": TRACE}, "ptrace_scope is 3", "run --paused"),
        ({"scope": 1, "container": True}, "lacks CAP_SYS_PTRACE", "--cap-add SYS_PTRACE"),
        ({"user": 0}, "lacks CAP_SYS_PTRACE", "--cap-add SYS_PTRACE"),
        ({"other": "CapPrm:\t400"}, "other rights", "sudo"),
        ({"scope": 0, "other": "TracerPid:\t12"}, "process 12 is tracing it", "Detach"),
        ({"own": "Seccomp:\t2"}, "seccomp", "--cap-add SYS_PTRACE"),
        ({"scope": 1, "user": 0, "rights": TRACE}, "AppArmor", "Allow ptrace"),
    ],
)
def test_each_cause_has_its_remedy(why, machine, cause, remedy):
    said = why(**machine)
    assert said.startswith("Not permitted to reach process 7: ")
    assert said.index(cause) < said.index(remedy)
    assert "\n" not in said


def test_macos_needs_root(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "sudo" in permission.why_not_permitted(7)


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_the_kernel_refuses_another_users_process():
    """As for root in a container."""
    with started("sleep", "600", user=54321, cwd="/") as other:
        command = [
            "setpriv",
            "--bounding-set=-sys_ptrace",
            Path(sys.executable).with_name("tapeline"),
        ]
        with started(*command, "attach", other.pid) as attach:
            said = attach.communicate()[1]
    assert attach.returncode == 2
    assert "belongs to the user 54321, and this process lacks CAP_SYS_PTRACE" in said
    assert "--cap-add SYS_PTRACE" in said
