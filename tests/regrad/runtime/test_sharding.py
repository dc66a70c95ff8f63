"""FSDP2 in two gloo processes on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "fsdp_rank.py"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_a_sharded_model_trains_as_the_whole_one_does(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    ranks = [subprocess.Popen([sys.executable, SCRIPT, r, tmp_path], env=environment) for r in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
