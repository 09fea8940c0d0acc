from http.server import BaseHTTPRequestHandler
from unittest.mock import patch

import pytest
from prefect.settings import PREFECT_API_URL, Settings, get_current_settings, temporary_settings

from milepost.flows.server import PrefectUnavailableError, short_timeout_client
from support.loopback import http_server


@pytest.fixture
def requests_to_a_busy_server():
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(503)
            self.send_header("Retry-After", "0")
            self.end_headers()

    with (
        http_server(Handler) as server,
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{server.server_port}/api"}),
    ):
        yield paths


@pytest.mark.parametrize(("options", "attempts"), [({}, 3), ({"retries": 0}, 1)])
def test_it_gives_up_soon_and_leaves_other_clients_their_retries(requests_to_a_busy_server, options, attempts):
    before = get_current_settings().client.max_retries
    with pytest.raises(PrefectUnavailableError, match="answered 503"), short_timeout_client(**options) as client:
        client.hello()
    assert requests_to_a_busy_server.count("/api/hello") == attempts
    assert get_current_settings().client.max_retries == before


def test_a_round_of_polling_does_not_validate_the_settings_again(requests_to_a_busy_server):
    with (
        patch.object(Settings, "__init__", autospec=True, side_effect=Settings.__init__) as validate,
        short_timeout_client(),
    ):
        assert get_current_settings().client.max_retries == 2
    validate.assert_not_called()
