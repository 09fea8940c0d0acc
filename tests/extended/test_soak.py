"""Kills one run's whole process group again and again, against a real S3 server. SOAK_KILLS sets how often."""

import os
import random
import re
import signal
import time
from collections import Counter

import psutil
import pytest

from milepost import api
from support.processes import is_gone, wait_until
from support.runs import garbage_in, result_of, unbroken, write_config

KILLS = int(os.environ.get("SOAK_KILLS", 200))
CHUNK_STEPS = 5
# Wide enough that an upload takes about as long as the chunk's steps, so that kills land in both.
SETTINGS = {"model.hidden": 128, "model.ffn": 384, "train.steps": 12 * KILLS, "train.ffn_dropout": 0.1, "keep.best": 1}


def steps_in(log):
    return [int(step) for step in re.findall(r"Step (\d+)/", log)]


def phase_of(log):
    """What it was doing, going by its last line."""
    last = ["", *log.splitlines()][-1]
    if steps := steps_in(last):
        return "training" if steps[0] % CHUNK_STEPS else "uploading"
    return "evaluating" if "is committed" in last else "between chunks" if "validation loss" in last else "starting"


@pytest.mark.parametrize("overlap", [False, True], ids=["blocking", "overlap"])
def test_random_kills_change_nothing(start, s3_server, bucket, tmp_path, overlap):
    assert s3_server.is_minio, "the soak needs minio on PATH"
    run, chance, began = f"{bucket}/run", random.Random(0), time.monotonic()
    config = write_config(tmp_path, SETTINGS | {"chunk.steps": CHUNK_STEPS, "chunk.overlap": overlap}, run=run)
    lost, phases, start_up_seconds = [], Counter(), 3.0
    for number in range(KILLS):
        command, started = start("train", config), time.monotonic()
        if number % 4:
            command.await_log("Step ")
            start_up_seconds = time.monotonic() - started
            time.sleep(chance.uniform(0, 0.4))
        else:
            time.sleep(chance.uniform(0, start_up_seconds))
        processes = [psutil.Process(command.pid), *command.children()]
        command.signal(signal.SIGKILL, group=True)
        assert command.result().code == -signal.SIGKILL, command.log
        wait_until(lambda processes=processes: all(map(is_gone, processes)), seconds=10)
        reached = max(steps_in(command.log), default=0)
        lost.append(max(0, reached - api.status(run).step) if reached else 0)
        phases[phase_of(command.log)] += 1
    committed = api.status(run).step
    assert start("train", config).result(seconds=3600).code == 0

    print(f"\n{KILLS} kills in {(time.monotonic() - began) / 60:.0f} min, over {committed:,} steps: {dict(phases)}")
    print(f"Steps lost to a kill: mean {sum(lost) / KILLS:.1f}, most {max(lost)}, with chunks of {CHUNK_STEPS}.")
    assert max(lost) <= CHUNK_STEPS * (1 + overlap)
    assert result_of(run) == unbroken(SETTINGS)
    assert garbage_in(run) == []
    assert s3_server.client.list_multipart_uploads(Bucket=s3_server.bucket).get("Uploads", []) == []
    assert api.verify(run).damaged == []
