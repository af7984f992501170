"""Systems Manager's sessions, for the nodes that a subclass names in `targets`."""

import os

from .model import Refusal
from .ssm_gateway import Gateway

DOCUMENTS = {"AWS-StartSSHSession": {"portNumber"}, "AWS-StartNonInteractiveCommand": {"command"}}


class SsmApi:
    def __init__(self, head):
        self.gateway = Gateway(head)
        self.disconnected = set()  # instance ids
        self.throttle = 0  # how many StartSession calls to come
        self.started = []  # (document, target)
        self.open_sessions, self.tokens = set(), []

    def StartSession(self, request):
        if self.throttle:
            self.throttle -= 1
            raise Refusal("ThrottlingException", "Rate exceeded")
        targets = [each for each in self.targets() if each[-19:] not in self.disconnected]
        if request["Target"] not in targets or request["region"] != "us-west-2":
            raise Refusal("TargetNotConnected", f"{request['Target']} is not connected.")
        if any(len(values[0]) > 65_535 for values in request["Parameters"].values()):
            raise Refusal("ValidationException", "A parameter is too long")
        if DOCUMENTS.get(request["DocumentName"]) != set(request["Parameters"]):
            raise Refusal("InvalidDocument", f"{request['DocumentName']} does not take these parameters")
        session, token = f"tester-{os.urandom(8).hex()}", f"token{os.urandom(24).hex()}"
        self.started.append((request["DocumentName"], request["Target"]))
        self.open_sessions.add(session)
        self.tokens.append(token)
        return {
            "SessionId": session,
            "TokenValue": token,
            "StreamUrl": self.gateway.expect(token, request["Parameters"] | {"target": request["Target"]}),
        }

    def TerminateSession(self, request):
        self.open_sessions.discard(request["SessionId"])
        return {"SessionId": request["SessionId"]}
