"""HyperPod's and Systems Manager's API on loopback, for one Slurm cluster called `research` in us-west-2.

Requests are held to botocore's model, with the enums, patterns and limits that botocore leaves to the server.
"""

import json
import os
import re
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.loaders
import botocore.model

from .ssm_gateway import Gateway

CLUSTER_ID = "k3v9x0q2m7ab"
PAGE = 2
DOCUMENTS = {"AWS-StartSSHSession": {"portNumber"}, "AWS-StartNonInteractiveCommand": {"command"}}


class Refusal(Exception):
    pass


@cache
def service(name):
    return botocore.model.ServiceModel(botocore.loaders.Loader().load_service_model(name, "service-2"))


def check(shape, value):
    limits = shape.metadata
    size = len(value) if isinstance(value, str | list | dict) else value
    is_valid = (
        (shape.type_name == "structure" or limits.get("min", size) <= size <= limits.get("max", size))
        and value in limits.get("enum", [value])
        and ("pattern" not in limits or re.fullmatch(limits["pattern"], value))
    )
    if not is_valid:
        raise Refusal("ValidationException", f"{value!r} is not a valid {shape.name}")
    if shape.type_name == "structure":
        for name, member in value.items():
            check(shape.members[name], member)
    elif shape.type_name in ("list", "map"):
        for member in value if shape.type_name == "list" else value.values():
            check(shape.member if shape.type_name == "list" else shape.value, member)


def node(group, number, status="Running"):
    return {"InstanceGroupName": group, "InstanceId": f"i-{number:017x}", "InstanceStatus": {"Status": status}}


class AwsApi:
    def __init__(self, head):
        self.gateway = Gateway(head)
        self.groups = {"boss": "Controller", "door": "Login", "door-gpus": "Compute"}
        self.nodes = [node("boss", 1), *(node("door-gpus", number) for number in range(2, 7)), node("door", 7)]
        self.orchestrator = "Slurm"
        self.disconnected = set()  # instance ids
        self.denied = set()  # operations and documents
        self.throttle = 0  # how many StartSession calls to come
        self.calls = []  # (operation, access key, region)
        self.started = []  # (document, target)
        self.open_sessions, self.tokens = set(), []
        api = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                try:
                    status, answer = 200, api.answer(self.headers, request)
                except Refusal as refusal:
                    status, answer = 400, {"__type": refusal.args[0], "Message": refusal.args[1]}
                body = json.dumps(answer).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.gateway.close()

    def answer(self, headers, request):
        key, region, name = re.search(r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)", headers["Authorization"]).groups()
        operation = headers["X-Amz-Target"].partition(".")[2]
        self.calls.append((operation, key, region))
        if key == "expired":
            raise Refusal("ExpiredTokenException", "The security token included in the request is expired")
        if key == "invalid":
            raise Refusal("UnrecognizedClientException", "The security token included in the request is invalid.")
        if self.denied & {operation, request.get("DocumentName")}:
            resource = request.get("DocumentName", "*")
            raise Refusal(
                "AccessDeniedException", f"User is not authorized to perform: {name}:{operation} on {resource}"
            )
        check(service(name).operation_model(operation).input_shape, request)
        if "ClusterName" in request and (request["ClusterName"], region) != ("research", "us-west-2"):
            raise Refusal("ResourceNotFound", f"Cluster with name {request['ClusterName']} not found")
        if not hasattr(self, operation):  # SendCommand among them, as on HyperPod
            raise Refusal("ValidationException", f"{operation} is not supported")
        return getattr(self, operation)(request | {"region": region})

    def ListClusters(self, request):
        return {"ClusterSummaries": [{"ClusterName": "research"}] * (request["region"] == "us-west-2")}

    def DescribeCluster(self, request):
        groups = [
            {"InstanceGroupName": name} | ({"SlurmConfig": {"NodeType": role}} if role else {})
            for name, role in self.groups.items()
        ]
        return {
            "ClusterArn": f"arn:aws:sagemaker:us-west-2:123456789012:cluster/{CLUSTER_ID}",
            "ClusterStatus": "InService",
            "Orchestrator": {self.orchestrator: {}},
            "InstanceGroups": groups,
        }

    def ListClusterNodes(self, request):
        nodes = [
            each for each in self.nodes if request.get("InstanceGroupNameContains", "") in each["InstanceGroupName"]
        ]
        start = int(request.get("NextToken", 0))
        more = {"NextToken": str(start + PAGE)} if nodes[start + PAGE :] else {}
        return {"ClusterNodeSummaries": nodes[start : start + PAGE]} | more

    def StartSession(self, request):
        if self.throttle:
            self.throttle -= 1
            raise Refusal("ThrottlingException", "Rate exceeded")
        targets = [
            f"sagemaker-cluster:{CLUSTER_ID}_{each['InstanceGroupName']}-{each['InstanceId']}"
            for each in self.nodes
            if each["InstanceId"] not in self.disconnected
        ]
        if request["Target"] not in targets or request["region"] != "us-west-2":
            raise Refusal("TargetNotConnected", f"{request['Target']} is not connected.")
        if DOCUMENTS.get(request["DocumentName"]) != set(request["Parameters"]):
            raise Refusal("InvalidDocument", f"{request['DocumentName']} does not take these parameters")
        session, token = f"tester-{os.urandom(8).hex()}", f"token{os.urandom(24).hex()}"
        self.started.append((request["DocumentName"], request["Target"]))
        self.open_sessions.add(session)
        self.tokens.append(token)
        return {
            "SessionId": session,
            "TokenValue": token,
            "StreamUrl": self.gateway.expect(token, request["Parameters"]),
        }

    def TerminateSession(self, request):
        self.open_sessions.discard(request["SessionId"])
        return {"SessionId": request["SessionId"]}
