import contextlib
import os
import subprocess
import sys


@contextlib.contextmanager
def torchrun(ranks, script, *arguments, restarts=0, exit_status=0):
    """The real launcher, on loopback. Its output goes to the test's own."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *rendezvous, f"--max-restarts={restarts}", script, *arguments]
    with subprocess.Popen(list(map(str, command)), env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as job:
        try:
            yield job
            assert job.wait(timeout=200) == exit_status
        finally:
            job.terminate()  # unlike a kill, this takes the workers along
