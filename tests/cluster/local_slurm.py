"""A real Slurm cluster of two nodes on loopback, with its config, key and state in one folder.

Start it inside the namespaces that run.sh makes. There, the nodes' names resolve, and no other network exists.
"""

import os
import secrets
import subprocess
import time

import psutil

NODES = ("node1", "node2")
_CONFIG = """\
ClusterName=fastnoisy
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# cred_expire is also how long a requeued job waits. Its default is two minutes.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
MpiDefault=none
# These leave the machine's cgroups alone. Like proctrack/cgroup, linuxproc signals every process of a step.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# A lost node is noticed after this many seconds, in place of 300, and is used again as soon as it is back.
SlurmdTimeout=10
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeAddr=127.0.0.11 Port=6821 CPUs=1
NodeName=node2 NodeAddr=127.0.0.12 Port=6822 CPUs=1
PartitionName=batch Nodes=ALL PriorityTier=1 Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def wait_for(condition, what, seconds=240):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.5)
    return result


class LocalSlurm:
    def __init__(self, folder):
        self.folder = folder
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = {}

    def start(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{ending}" for option, ending in files.items()]
        # Without --force, munged refuses a socket in a folder that other users cannot enter.
        self._start_daemon("munged", "munged", "--foreground", "--force", *options)
        wait_for((folder / "munge.socket").exists, "munged")
        self._start_daemon("slurmctld", "slurmctld", "-D")
        for node in NODES:
            self.start_node(node)
        wait_for(lambda: self.run("sinfo", "-h", "-p", "batch", "-o", "%D %t") == "2 idle", "the nodes")

    def start_node(self, node):
        """A node has its own host name and process table, so all that runs on it ends with its first process."""
        namespaces = ["unshare", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._start_daemon(node, *namespaces, "bash", "-c", f"hostname {node}; slurmd -D -b -N {node} & wait")

    def kill_node(self, node):
        """End the node's slurmd and jobs at once, with no warning."""
        daemon = self._daemons.pop(node)
        for first_process in psutil.Process(daemon.pid).children():
            first_process.kill()
        daemon.wait()

    def stop(self):
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()

    def run(self, *command, **variables):
        """Return what a client command prints."""
        environment = self._environment | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(list(map(str, command)), env=environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        """Return one of squeue's fields, such as State or RestartCnt."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:100")

    def _start_daemon(self, name, *command):
        with (self.folder / f"{name}.log").open("a") as log:
            self._daemons[name] = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
