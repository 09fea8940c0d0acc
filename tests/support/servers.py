"""An S3 server and a Prefect server, on loopback."""

import shutil
import socket
import sys
from contextlib import ExitStack, contextmanager

import botocore.config
import botocore.exceptions
import botocore.session

from .processes import Command, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class S3Server:
    """MinIO when it is on PATH, else moto."""

    bucket = "milepost"
    is_minio = shutil.which("minio") is not None

    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id="dummy-access-key",
            aws_secret_access_key="dummy-secret-key",
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def __enter__(self):
        self.start()
        self.client.create_bucket(Bucket=self.bucket)
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        if self.is_minio:
            arguments = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self._port}", self._folder / "data"]
            arguments += ["--certs-dir", self._folder / "certs"]
        else:
            arguments = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self._port]
        environment = {
            "MINIO_ROOT_USER": "dummy-access-key",
            "MINIO_ROOT_PASSWORD": "dummy-secret-key",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        self._command = Command(arguments, self._folder / "log", env=environment)
        wait_until(self._answers, explain=lambda: self._command.log)

    def kill(self):
        self._command.kill()

    def _answers(self):
        try:
            return self.client.list_buckets()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False


@contextmanager
def shared_prefect():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from milepost.flows.deploy.temporary import prefect_server

    with ExitStack() as stack:
        url = stack.enter_context(prefect_server())
        # Only the tests that ask for the server are pointed at it.
        stack.enter_context(temporary_settings(restore_defaults={PREFECT_API_URL}))
        yield url


@contextmanager
def launchers(folder, environments, *arguments):
    """Runs a command under one torchrun for each environment, as if each were a machine."""
    launch = ["torchrun", "--nnodes", len(environments), "--master-addr", "127.0.0.1", "--master-port", free_port()]
    commands = [
        Command([*launch, "--no-python", "--node-rank", node, "milepost", *arguments], folder / str(node), environment)
        for node, environment in enumerate(environments)
    ]
    try:
        yield commands
    finally:
        for command in commands:
            if command.process.poll() is None:
                command.process.terminate()  # torchrun's children have process groups of their own.
