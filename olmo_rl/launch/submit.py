"""The only place that talks to Beaker."""

import uuid
from pathlib import Path
from typing import NamedTuple

import grpc
import requests
from beaker import Beaker, exceptions

from olmo_rl.errors import RunError, UsageError
from olmo_rl.launch.experiment import check_continues
from olmo_rl.launch.job import ARCHIVE, Job
from olmo_rl.launch.secrets import find_secrets
from olmo_rl.store.mirror import is_url

CONNECT_SECONDS = 20.0


class Submitted(NamedTuple):
    url: str
    save_folder: str
    secrets: dict[str, str]
    """Those that were attached by convention, by their variables."""


def submit(job: Job) -> Submitted:
    # OLMo-core's `get_beaker_client` would erase the user's default workspace when none is given.
    workspace = job.config.launch.workspace
    chosen = {"default_workspace": workspace} if workspace else {}
    try:
        with Beaker.from_env(check_for_upgrades=False, **chosen) as beaker:
            return _submit(beaker, job)
    except exceptions.BeakerConfigurationError as error:
        raise UsageError(f"Beaker is not set up here ({error}). Set BEAKER_TOKEN; --dry-run needs none.") from None
    except exceptions.BeakerWorkspaceNotSet:
        raise UsageError("Your Beaker config has no default workspace. Give --launch.workspace=ORG/NAME.") from None
    except exceptions.BeakerWorkspaceNotFound as error:
        raise UsageError(f"Beaker has no workspace {error}. Check launch.workspace.") from None
    except exceptions.BeakerImageNotFound as error:
        raise UsageError(f"Beaker has no image {error}. Check launch.image.") from None
    except exceptions.BeakerBudgetNotFound as error:
        raise UsageError(f"Beaker has no budget {error}. Check launch.budget.") from None
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise UsageError("Beaker does not accept your token. Set BEAKER_TOKEN to a current one.") from None
        raise RunError(f"Beaker did not take the job: {error.details()}") from None
    except (exceptions.BeakerError, requests.RequestException) as error:
        raise RunError(f"Beaker did not take the job: {error}") from None


def _submit(beaker: Beaker, job: Job) -> Submitted:
    _check_connection(beaker.config.rpc_address)
    _check_workspace(beaker, job)
    user = beaker.user_name
    secrets = find_secrets(job.config, user, [secret.name for secret in beaker.secret.list()])
    if job.task != "eval" and not is_url(job.save_folder(user)):
        # Where this machine has Weka too, the job need not wait in line to be refused.
        check_continues(job.bundle.config, Path(job.save_folder(user)))
    _upload(beaker, job)
    spec = job.spec(user, secrets)
    try:
        workload = beaker.experiment.create(name=job.name, spec=spec)
    except exceptions.BeakerExperimentConflict:
        workload = beaker.experiment.create(name=f"{job.name}-{uuid.uuid4().hex[:6]}", spec=spec)
    return Submitted(beaker.workload.url(workload), job.save_folder(user), secrets)


def _check_connection(address: str) -> None:
    """Beaker's client tries a server that does not answer for ever, in silence."""
    with grpc.secure_channel(address, grpc.ssl_channel_credentials()) as channel:
        try:
            grpc.channel_ready_future(channel).result(CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise RunError(f"Beaker does not answer at {address}. Check the network.") from None


def _check_workspace(beaker: Beaker, job: Job) -> None:
    workspace = beaker.workspace.get()
    if job.config.launch.budget is None and not workspace.budget_id:
        raise UsageError(f"The workspace {workspace.name} has no budget of its own. Give --launch.budget=ORG/NAME.")
    beaker.image.get(job.image)


def _upload(beaker: Beaker, job: Job) -> None:
    """The name is a hash of the content, so a whole dataset of that name is the right one."""
    try:
        dataset = beaker.dataset.create(job.dataset, budget=job.config.launch.budget, commit=False)
    except exceptions.BeakerDatasetConflict:
        dataset = beaker.dataset.get(f"{beaker.user_name}/{job.dataset}")
    if not dataset.HasField("committed"):
        beaker.dataset.upload(dataset, job.archive, ARCHIVE)
        beaker.dataset.commit(dataset)
