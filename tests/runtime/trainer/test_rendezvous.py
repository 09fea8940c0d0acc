"""Several machines: how they find each other, and what happens when one of them alone fails."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch.distributed as dist

from milepost import api
from milepost.runtime.trainer.rendezvous import agree_on_a_name, choose_interface
from support.metadata import MetadataService
from support.runs import write_config
from support.servers import launchers
from support.trainer_faults import Fault


@pytest.mark.parametrize("resolved", ["192.0.2.1", "127.0.1.1"], ids=["as the others do", "to loopback"])
def test_gloo_listens_where_the_other_machines_reach_the_first(monkeypatch, resolved):
    """No socket is opened: the routes and interfaces are those of a machine that is made up."""
    monkeypatch.setattr(os, "environ", {})
    (store := dist.HashStore()).set("master", "192.0.2.1")
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ens5": "192.0.2.1"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    route = MagicMock()
    route.__enter__.return_value = route
    route.getsockname = lambda: (
        "127.0.0.1" if route.connect.call_args.args[0][0].startswith("127") else "192.0.2.1",
        0,
    )
    with patch.object(socket, "socket", return_value=route), patch("psutil.net_if_addrs", return_value=interfaces):
        choose_interface(store, resolved, is_last_rank=False)
    assert os.environ == {"GLOO_SOCKET_IFNAME": "ens5"}


def test_each_launch_agrees_on_a_new_name_in_a_store_that_holds_the_last():
    store, launches = dist.HashStore(), []
    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            launches.append(set(pool.map(lambda rank: agree_on_a_name(store, rank, 3), range(3))))
    assert [len(names) for names in launches] == [1, 1, 1]
    assert len(set.union(*launches)) == 3


@pytest.fixture
def launch(prefect, tmp_path):
    """Runs two launchers as two machines would, the second with more variables. Returns both results."""

    def call(*arguments, second=None):
        with launchers(tmp_path, [{}, second], *arguments, plain=True) as commands:
            return [command.result(120) for command in commands]

    return call


def test_a_later_machine_without_credentials_is_named_on_the_first(launch, bucket, tmp_path):
    config = write_config(tmp_path, run=bucket)
    first, second = launch("train", config, second={"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None})
    error = api.status(bucket).error
    assert error.startswith(f"On rank 1, on {socket.gethostname()}: ")
    assert "credentials" in error
    assert error.splitlines()[0] in first.err
    assert error.splitlines()[0] in second.err


def test_a_later_machine_without_the_folder_is_named_on_the_first(launch, tmp_path):
    fault = Fault(tmp_path, "no folder", rank="1")
    first, _ = launch("train", write_config(tmp_path), second=fault.env)
    assert f"On rank 1, on {socket.gethostname()}: There is nothing at" in first.err
    assert "a folder that all machines mount" in first.err


def test_a_later_machine_that_runs_out_of_memory_shrinks_the_next_launch(launch, tmp_path):
    config, fault = write_config(tmp_path, {"train.steps": 4}), Fault(tmp_path, "out of memory", rank="1")
    first, _ = launch("train", config, second=fault.env)
    assert "Start the launchers again, and the run goes on with micro-batches of 1 row" in first.err
    assert [result.code for result in launch("train", config, second=fault.env)] == [0, 0]
    assert (api.status(config).state, api.status(config).machine.micro_batch_rows) == ("complete", 1)


def test_each_machine_asks_for_its_own_preemption_notice(launch, tmp_path):
    """The stand-in warns only its second caller, since the first machine asks before the other has the config."""
    with MetadataService() as service:
        callers = []
        service.is_for = lambda caller: callers.append(caller) or caller != callers[0]
        service.preempted = True
        endless = {"train.steps": 10**6, "hardware.preemption_notice": {"provider": "gcp", "url": service.url}}
        first, second = launch("train", write_config(tmp_path, endless))
    assert "Stopped by a signal" in first.out
    assert ("take this machine away" in first.err, "take this machine away" in second.err) == (False, True)


def test_plan_measures_all_the_ranks(launch, tmp_path):
    first, second = launch("plan", write_config(tmp_path), "--json")
    assert (first.json["machine"]["processes"], second.code, second.out) == (2, 0, "")
