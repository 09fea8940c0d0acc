"""Only the owner of a server that Milepost starts is let in."""

import re
import shlex
import stat

import httpx
import pytest
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_KEY,
    PREFECT_API_URL,
    PREFECT_HOME,
    PREFECT_SERVER_API_AUTH_STRING,
    get_current_settings,
    temporary_settings,
)

from milepost import api
from milepost.flows.server import logged_in, server_password
from support.processes import wait_until
from support.runs import write_config
from support.servers import free_port


def assert_closed_to_strangers(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.post("/deployments/filter").status_code == 401
        assert client.post("/deployments/filter", auth=("milepost", "a-guess")).status_code == 401
        asking = {"Origin": "https://example.invalid", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in client.options("/deployments/filter", headers=asking).headers


def test_a_commands_temporary_server_is_closed_to_strangers(prefect):
    assert_closed_to_strangers(prefect)


@pytest.mark.slow
def test_serve_is_closed_to_strangers_and_prints_the_line_that_lets_its_owner_in(spawn, tmp_path, run):
    port, home = free_port(), tmp_path / "prefect home"
    url, env = f"http://127.0.0.1:{port}/api", {"PREFECT_HOME": str(home), "PREFECT_API_URL": None}
    serve = spawn("milepost", "serve", "--port", port, env=env)
    serve.await_log("Ctrl-C")
    assert_closed_to_strangers(url)

    config = write_config(tmp_path, {"train.steps": 2}, run=run)
    export = re.search("export PREFECT_API_URL.*", serve.log)[0]
    script = f"{export}; prefect deployment run prepare/run -p target={shlex.quote(str(config))}"
    by_prefect = spawn("bash", "-c", script, env={"PREFECT_HOME": str(tmp_path / "another")})
    by_us = spawn("milepost", "schedule", config, "--cron", "0 0 1 1 *", env=env | {"PREFECT_API_URL": url})
    assert (by_prefect.result().code, by_us.result().code) == (0, 0), by_prefect.log + by_us.log
    wait_until(lambda: api.status(run).dataset, explain=lambda: serve.log)
    assert (home / "milepost-password").read_text().strip().partition(":")[2] not in serve.log


def test_a_wrong_password_is_bad_input(prefect, cli, tmp_path, run):
    with temporary_settings({PREFECT_API_AUTH_STRING: "milepost:a-guess"}):
        result = cli("schedule", write_config(tmp_path, run=run))
    assert (result.code, "PREFECT_API_AUTH_STRING" in result.err) == (2, True)


def test_the_password_is_made_once_and_only_its_owner_can_read_it(tmp_path):
    file = tmp_path / "new/milepost-password"
    with temporary_settings({PREFECT_HOME: file.parent}):
        first = server_password()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        file.chmod(0o644)
        assert (server_password(), stat.S_IMODE(file.stat().st_mode)) == (first, 0o600)
        file.unlink()
        assert server_password() != first
        with temporary_settings({PREFECT_SERVER_API_AUTH_STRING: "me:mine"}):
            assert server_password() == "me:mine"


@pytest.mark.parametrize(
    ("settings", "is_sent"),
    [
        ({PREFECT_API_URL: "http://localhost:9/api"}, True),
        ({PREFECT_API_URL: "https://prefect.example.invalid/api"}, False),
        ({PREFECT_API_URL: "http://127.0.0.1:9/api", PREFECT_API_KEY: "dummy"}, False),
    ],
)
def test_the_password_goes_only_to_this_machine_and_replaces_no_credentials(tmp_path, settings, is_sent):
    with temporary_settings({PREFECT_HOME: tmp_path, PREFECT_API_AUTH_STRING: None} | settings):
        password = server_password()
        with logged_in():
            sent = get_current_settings().api.auth_string
    assert (sent and sent.get_secret_value()) == (password if is_sent else None)
