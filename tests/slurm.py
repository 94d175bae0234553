"""A real SLURM of one node, which listens on loopback only. It takes root and Debian's packages, which it installs."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

PACKAGES = ("slurmctld", "slurmd", "slurm-client", "munge")
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
KillWait=120
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES
"""


def command(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.1)
    return found


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [server.getsockname()[1] for server in (one, other)]


@contextmanager
def _daemon(home, *words):
    with Path(home, f"{words[0]}.log").open("w") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def cluster():
    """Within it, SLURM's commands talk to this cluster alone."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(TemporaryDirectory()))
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, home=home, ports=_free_ports()))
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(_daemon(home, "munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files))
        wait_until((home / "munge.socket").exists, 30)
        stack.enter_context(_daemon(home, "slurmctld", "-D", "-i"))
        stack.enter_context(_daemon(home, "slurmd", "-D"))
        wait_until(lambda: b"idle\n" in subprocess.run(["sinfo", "-ho", "%T"], capture_output=True).stdout, 60)
        try:
            yield
        finally:
            command("scancel", "--partition=main")
            wait_until(lambda: not command("squeue", "--noheader"))


@pytest.fixture(scope="module")
def slurm():
    if not shutil.which("apt-get") or os.geteuid() != 0:
        pytest.skip("a SLURM of its own needs root on Debian or Ubuntu")
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        command("apt-get", "update")
        command("apt-get", "install", "--yes", "--no-install-recommends", *PACKAGES)
    with cluster():
        yield
