"""The only place that talks to Beaker."""

import secrets
from typing import NamedTuple

import grpc
import requests
from beaker import Beaker, exceptions

from olmo_rl.errors import RunError, UsageError, suggest
from olmo_rl.launch.job import ARCHIVE, Job

CONNECT_SECONDS = 20.0


class Submitted(NamedTuple):
    url: str
    save_folder: str


def submit(job: Job) -> Submitted:
    # OLMo-core's `get_beaker_client` would erase the user's default workspace when none is given.
    chosen = {"default_workspace": job.beaker.workspace} if job.beaker.workspace else {}
    try:
        with Beaker.from_env(check_for_upgrades=False, **chosen) as beaker:
            _check_connection(beaker.config.rpc_address)
            _check_workspace(beaker, job)
            _upload(beaker, job)
            spec = job.spec(beaker.user_name)
            try:
                workload = beaker.experiment.create(name=job.beaker.name, spec=spec)
            except exceptions.BeakerExperimentConflict:
                workload = beaker.experiment.create(name=f"{job.beaker.name}-{secrets.token_hex(3)}", spec=spec)
            return Submitted(beaker.workload.url(workload), job.save_folder(beaker.user_name))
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


def _check_connection(address: str) -> None:
    """Beaker's client tries a server that does not answer for ever, in silence."""
    with grpc.secure_channel(address, grpc.ssl_channel_credentials()) as channel:
        try:
            grpc.channel_ready_future(channel).result(CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise RunError(f"Beaker does not answer at {address}. Check the network.") from None


def _check_workspace(beaker: Beaker, job: Job) -> None:
    workspace = beaker.workspace.get()
    if job.beaker.budget is None and not workspace.budget_id:
        raise UsageError(f"The workspace {workspace.name} has no budget of its own. Give --launch.budget=ORG/NAME.")
    beaker.image.get(job.beaker.beaker_image)
    # Upstream's check reads each value. A listing has names only, in which Beaker ignores letter case.
    known = [secret.name for secret in beaker.secret.list()] if job.beaker.env_secrets else []
    for wanted in job.beaker.env_secrets:
        if wanted.secret.lower() not in map(str.lower, known):
            raise UsageError(
                f"The workspace {workspace.name} lacks the secret that launch.secrets.{wanted.name} names. "
                f"Store it with `beaker secret write`. {suggest(wanted.secret, known) if known else ''}"
            )


def _upload(beaker: Beaker, job: Job) -> None:
    """The name is a hash of the content, so a whole dataset of that name is the right one."""
    try:
        dataset = beaker.dataset.create(job.dataset, budget=job.beaker.budget, commit=False)
    except exceptions.BeakerDatasetConflict:
        dataset = beaker.dataset.get(f"{beaker.user_name}/{job.dataset}")
    if not dataset.HasField("committed"):
        beaker.dataset.upload(dataset, job.archive, ARCHIVE)
        beaker.dataset.commit(dataset)
