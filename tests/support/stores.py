"""A server of each kind of store, on loopback. Each has a `root` URL, and the `environment` that leads to it."""

import base64
import json
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

from .processes import Command, wait_until
from .servers import free_port

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


def self_signed(folder):
    """Returns a certificate for 127.0.0.1 and its key, under the names that MinIO looks for."""
    folder.mkdir(exist_ok=True)
    certificate, key = folder / "public.crt", folder / "private.key"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


def require(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on PATH")


class S3Server:
    """MinIO when it is on PATH, else moto."""

    bucket, root = "milepost", "s3://milepost"
    is_minio = shutil.which("minio") is not None

    def __init__(self, folder, certificate=None):
        self._folder, self._port = folder, free_port()
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._port}"
        self.environment = {"AWS_ENDPOINT_URL": self.url} | ({"AWS_CA_BUNDLE": str(certificate)} if certificate else {})
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            verify=certificate and str(certificate),
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def __enter__(self):
        self.start()
        self.client.create_bucket(Bucket=self.bucket)
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        environment |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        self._command = Command(self._arguments(), self._folder / "log", env=environment)
        wait_until(self._answers, explain=lambda: self._command.log)

    def kill(self):
        self._command.kill()

    def _arguments(self):
        if not self.is_minio:
            return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self._port]
        folders = [self._folder / "data", "--certs-dir", self._folder / "certs"]
        return ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self._port}", *folders]

    def _answers(self):
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return self.client.list_buckets()


class MinioOverTls(S3Server):
    def __init__(self, folder):
        require("minio")
        super().__init__(folder, self_signed(folder / "certs")[0])


class SeaweedFS(S3Server):
    def _arguments(self):
        require("weed")
        user = {"name": "dummy", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (users := self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        ports = ["s3.port.grpc", *(f"{it}.port{end}" for it in ("master", "volume", "filer") for end in ("", ".grpc"))]
        with ExitStack() as stack:  # Ports that are held together are all different.
            held = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in ports}
            options = {name: listener.getsockname()[1] for name, listener in held.items()}
        options |= {"s3.port": self._port, "s3.port.iceberg": 0, "s3.config": users, "dir": self._folder}
        options |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1", "master.telemetry": "false"}
        options |= {"master.volumeSizeLimitMB": 256, "volume.max": 20, "volume.minFreeSpace": 0}
        options |= {"filer.localSocket": self._folder / "filer", "s3.localSocket": self._folder / "s3"}
        return ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]


def azure_environment(port, secret=SECRET):
    key = base64.b64encode(secret.encode()).decode()
    text = f"AccountName=dummy;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/dummy"
    return {"AZURE_STORAGE_CONNECTION_STRING": text}


class Azurite:
    root = "az://milepost"

    def __init__(self, folder):
        require("azurite-blob")
        self._folder, self.port = folder, free_port()
        self.environment = azure_environment(self.port)

    def __enter__(self):
        from azure.storage.blob import ContainerClient

        arguments = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", self.port, "--inMemoryPersistence"]
        arguments += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        accounts = {"AZURITE_ACCOUNTS": f"dummy:{base64.b64encode(SECRET.encode()).decode()}"}
        self._command = Command(arguments, self._folder / "log", env=accounts, cwd=self._folder)
        self._command.await_log("successfully listens")
        self.client = ContainerClient.from_connection_string(*self.environment.values(), "milepost")
        self.client.create_container()
        return self

    def __exit__(self, *_):
        self._command.kill()
