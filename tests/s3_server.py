"""A real S3 server on loopback: SeaweedFS, which conda-forge has as `seaweedfs`."""

import shutil
import subprocess

import boto3
import botocore.exceptions
import pytest

from tests.jobs import wait_until
from tests.ranks import free_port


def serve_bucket(tmp_path, monkeypatch):
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={tmp_path}"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("S3_PROFILE", raising=False)
    client = boto3.client("s3")

    def made_bucket():
        try:
            return client.create_bucket(Bucket="runs")
        except (botocore.exceptions.ConnectionError, botocore.exceptions.ClientError):
            return False

    with (tmp_path / "weed.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            wait_until(made_bucket)
            yield client
        finally:
            server.kill()


def keys(client):
    return {entry["Key"].removeprefix("a/run/") for entry in client.list_objects_v2(Bucket="runs").get("Contents", [])}
