"""Two processes share a sweep of six arms in a bucket, and are killed at random."""

import random
import re
import signal
import time

from milepost import api
from support.processes import wait_until
from support.runs import entries_of, result_of, unbroken, write_config

SETTINGS = {"train.optimizer.name": "adamw", "chunk.steps": 10, "tokenizer": {"vocab_size": 400}}
GRID = ["--vary", "train.optimizer.lr=0.001,0.003,0.01", "--vary", "train.steps=100,200"]


def test_each_arm_ends_as_the_run_alone_and_the_corpus_is_tokenized_once(start, bucket, tmp_path):
    config, chance, finished, kills = write_config(tmp_path, SETTINGS, run=bucket), random.Random(0), [], 0
    running = [start("sweep", config, *GRID) for _ in range(2)]
    wait_until(lambda: any("Training lr=" in it.log for it in running), explain=lambda: running[0].log)
    logs = list(running)
    while running:
        victim = chance.choice(running)
        commits = victim.log.count("is committed") + chance.randint(1, 4)
        wait_until(lambda: victim.process.poll() is not None or victim.log.count("is committed") >= commits)  # noqa: B023
        time.sleep(chance.random() / 2)  # This chooses the moment of the kill.
        running.remove(victim)
        if victim.process.poll() is None:
            victim.signal(signal.SIGKILL, group=True)
            kills += 1
            running.append(start("sweep", bucket))
            logs.append(running[-1])
        finished.append(victim.result().code)

    arms = api.sweep(bucket, train=False).arms
    unclean = sum("did not release" in entry.note for arm in arms for entry in entries_of(arm.run))
    print(f"\n{kills} kills, of which {unclean} held an arm.")
    assert (sorted(set(finished)), len(arms), unclean >= 3) == ([-signal.SIGKILL, 0], 6, True)
    for arm in arms:
        assert (result_of(arm.run), api.verify(arm.run).damaged) == (unbroken(SETTINGS | arm.settings), [])
    turns = [turn for command in logs for turn in re.split("(?:Preparing|Training) lr=", command.log)]
    assert [sum(text in turn for turn in turns) for text in ("Training a tokenizer", "tokenize: ")] == [1, 1]
