"""A stand-in for Beaker's server, on loopback, for the real client: gRPC over TLS, and HTTP."""

import contextlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import grpc
from beaker import beaker_pb2 as pb2
from beaker import beaker_pb2_grpc

TOKEN = "stand-in-token"
USER = "ada"


class StandIn(beaker_pb2_grpc.BeakerServicer):
    def __init__(self):
        self.reset()

    def reset(self):
        self.experiments = {}
        self.datasets = {}  # By name: its files.
        self.committed = set()
        self.requests = []
        self.budget = "budget-id"
        self.refusal = None
        self.secrets = ["ADA_WANDB"]
        self.descriptions = []

    def ResolveOrganizationName(self, request, context):
        return pb2.ResolveOrganizationNameResponse(organization_id="ai2")

    def ResolveWorkspaceName(self, request, context):
        if dict(context.invocation_metadata())["authorization"] != f"bearer {TOKEN}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad token")
        if request.workspace_name != "lab":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such workspace")
        return pb2.ResolveWorkspaceNameResponse(workspace_id="lab")

    def GetWorkspace(self, request, context):
        return pb2.GetWorkspaceResponse(workspace=pb2.Workspace(id="lab", name="lab", budget_id=self.budget))

    def ResolveBudgetName(self, request, context):
        return pb2.ResolveBudgetNameResponse(budget_id=request.budget_name)

    def ResolveImageName(self, request, context):
        if request.image_name == "absent":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such image")
        return pb2.ResolveImageNameResponse(image_id=request.image_name)

    def GetImage(self, request, context):
        return pb2.GetImageResponse(image=pb2.Image(id=request.image_id))

    def GetUser(self, request, context):
        return pb2.GetUserResponse(user=pb2.User(id=USER, name=USER))

    def ListSecrets(self, request, context):
        return pb2.ListSecretsResponse(secrets=[pb2.Secret(name=name) for name in self.secrets])

    def ResolveDatasetName(self, request, context):
        assert request.author_name == USER
        return pb2.ResolveDatasetNameResponse(dataset_id=request.dataset_name)

    def GetDataset(self, request, context):
        committed = {"seconds": 1} if request.dataset_id in self.committed else None
        return pb2.GetDatasetResponse(dataset=pb2.Dataset(id=request.dataset_id, committed=committed))

    def GetWorkload(self, request, context):
        return pb2.GetWorkloadResponse(workload=pb2.Workload(experiment=pb2.Experiment(id=request.workload_id)))

    def UpdateWorkload(self, request, context):
        self.descriptions.append(request.description)
        return pb2.UpdateWorkloadResponse()

    def http(self, method, path, name, body):
        self.requests.append((method, path))
        match method, path.strip("/").removeprefix("api/v3/").split("/"):
            case "POST", ["workspaces", "lab", "experiments"]:
                if self.refusal:
                    return 400, {"message": self.refusal}
                if name in self.experiments:
                    return 409, {"message": "taken"}
                self.experiments[name] = json.loads(body)
                return 200, {"id": name}
            case "POST", ["datasets"]:
                if name in self.datasets:
                    return 409, {"message": "taken"}
                self.datasets[name] = {}
            case "PUT", ["datasets", name, "files", file]:
                self.datasets[name][file] = body
            case "PATCH", ["datasets", name]:
                self.committed.add(name)
            case "GET", ["datasets", name]:
                pass
            case _:
                return 404, {"message": f"{method} {path} is not expected"}
        return 200, {"id": name, "storage": {"id": name, "token": "t", "tokenExpires": "", "address": self.address}}


@contextlib.contextmanager
def serving(folder):
    """Gives the server, whose `config` aims both of the client's channels at it."""
    key, certificate, stand_in = folder / "key.pem", folder / "certificate.pem", StandIn()
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=stand-in -addext"
    subprocess.run(
        ["openssl", *options.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url, body = urlparse(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = stand_in.http(self.command, url.path, parse_qs(url.query).get("name", [None])[0], body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_PUT = do_PATCH = answer

        def log_message(self, *_):
            pass

    web = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=web.serve_forever, daemon=True).start()
    rpc = grpc.server(ThreadPoolExecutor(2))
    beaker_pb2_grpc.add_BeakerServicer_to_server(stand_in, rpc)
    port = rpc.add_secure_port(
        "127.0.0.1:0", grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    )
    rpc.start()
    stand_in.address = f"http://127.0.0.1:{web.server_port}"
    stand_in.config = {"user_token": TOKEN, "rpc_address": f"127.0.0.1:{port}", "agent_address": stand_in.address}
    stand_in.certificate = certificate
    try:
        yield stand_in
    finally:
        rpc.stop(0).wait()
        web.shutdown()
        web.server_close()
