"""An AWS profile and region, chosen as the AWS CLI chooses them, and AWS's errors in plain words."""

import os
import random
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import boto3
from botocore import exceptions
from botocore.config import Config

from ..agent.core.errors import HpslurmError, InputError, UnreachableError
from ..agent.core.wire import Json

_THROTTLED = ("ThrottlingException", "Throttling", "TooManyRequestsException", "RequestLimitExceeded")
_PATIENCE_WITH_THROTTLING_SECONDS = 30  # a whole account may start three SSM sessions a second
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired")
_INVALID = ("UnrecognizedClientException", "InvalidClientTokenId", "InvalidSignatureException", "AuthFailure")
_DENIED = ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403")
# Each service's name for the token of the next page, in its answer and in the request.
_TOKENS = {
    "NextToken": "NextToken",
    "nextToken": "nextToken",
    "Marker": "Marker",
    "NextContinuationToken": "ContinuationToken",
}


class AwsError(UnreachableError):
    """AWS answered with an error. Callers that expect a `code` give it words of their own."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class DeniedError(AwsError):
    """The caller's IAM policies do not allow the call."""


class NoRegionError(InputError):
    pass


class Identity(NamedTuple):
    partition: str
    number: str


class Account:
    def __init__(self, profile: str | None, region: str | None) -> None:
        self.given_profile = profile
        try:
            # boto3 reads only AWS_DEFAULT_REGION. The AWS CLI puts AWS_REGION first.
            region = region or os.environ.get("AWS_REGION") or None
            self._session = boto3.Session(profile_name=profile, region_name=region)
            self.region: str = self._session.region_name
        except exceptions.BotoCoreError as error:
            raise InputError(f"{error}. Check --profile, AWS_PROFILE and ~/.aws/config.") from None
        if not self.region:
            raise NoRegionError("No AWS region is set. Add --region, or set AWS_REGION.")
        self._clients: dict[str, Any] = {}

    def _client(self, service: str) -> Any:
        if service not in self._clients:
            config = Config(retries={"mode": "standard"}, connect_timeout=8, read_timeout=30)
            self._clients[service] = self._session.client(service, config=config)  # type: ignore[call-overload]
        return self._clients[service]

    def endpoint(self, service: str) -> str:
        return str(self._client(service).meta.endpoint_url)

    def call(self, service: str, operation: str, **request: object) -> Json:
        deadline = time.monotonic() + _PATIENCE_WITH_THROTTLING_SECONDS
        while True:
            try:
                return dict(getattr(self._client(service), operation)(**request))
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] not in _THROTTLED or time.monotonic() > deadline:
                    raise self._refusal(service, error) from None
            except exceptions.BotoCoreError as error:
                raise self._failure(error) from None
            time.sleep(random.uniform(0.2, 2))

    def items(self, service: str, operation: str, key: str, **request: object) -> Iterator[Json]:
        """Every page of a list."""
        while True:
            page = self.call(service, operation, **request)
            yield from page.get(key, ())
            if not (token := {asked: page[given] for given, asked in _TOKENS.items() if page.get(given)}):
                return
            request |= token

    def find(self, service: str, operation: str, absent: str, **request: object) -> Json | None:
        """None where AWS answers with the error code `absent`."""
        try:
            return self.call(service, operation, **request)
        except AwsError as error:
            if error.code != absent:
                raise
            return None

    def enum(self, service: str, shape: str) -> list[str]:
        return list(self._client(service).meta.service_model.shape_for(shape).enum)

    @cached_property
    def identity(self) -> Identity:
        _, partition, _, _, number, _ = self.call("sts", "get_caller_identity")["Arn"].split(":", 5)
        return Identity(partition, number)

    def command(self, words: str, program: str = "aws") -> str:
        """A command for the user to run, with the same profile and region."""
        return f"{program} {words} --region {self.region}" + (
            f" --profile {self.given_profile}" if self.given_profile else ""
        )

    def own_command(self, words: str) -> str:
        return self.command(words, "hpslurm")

    @property
    def whose(self) -> str:
        from_variables = os.environ.get("AWS_ACCESS_KEY_ID") and not self.given_profile
        return "in AWS_ACCESS_KEY_ID" if from_variables else f"of profile {self._session.profile_name}"

    def _expired(self) -> UnreachableError:
        return UnreachableError(
            f"The AWS credentials {self.whose} have expired. Renew them ('aws sso login', for SSO)."
        )

    def _refusal(self, service: str, error: exceptions.ClientError) -> HpslurmError:
        code, said = error.response["Error"]["Code"], error.response["Error"].get("Message", "").rstrip(".")
        action = f"{service.replace('-', '')}:{error.operation_name}"
        if code in _EXPIRED:
            return self._expired()
        if code in _INVALID:
            return UnreachableError(
                f"AWS does not accept the credentials {self.whose} in {self.region}: {said}. "
                "Check them and this machine's clock, and that the region is enabled for the account."
            )
        if code in _DENIED:
            return DeniedError(
                f"AWS denies {action}: {said}. Ask your administrator to allow it, or use another --profile."
            )
        if code in _THROTTLED:
            return AwsError(f"AWS keeps throttling {action}. Try again in a minute.", code)
        return AwsError(f"AWS refused {action} ({code}): {said}.", code)

    def _failure(self, error: exceptions.BotoCoreError) -> HpslurmError:
        if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
            return self._expired()
        if isinstance(error, exceptions.NoCredentialsError):
            return UnreachableError("No AWS credentials were found. Add --profile, or set AWS_PROFILE.")
        if isinstance(error, exceptions.ParamValidationError):
            return InputError(f"This cannot be asked of AWS. {' '.join(str(error).split())}")
        if isinstance(error, exceptions.InvalidRegionError):
            return InputError(f"{self.region!r} is not a region. Write one such as us-west-2.")
        if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            return UnreachableError(f"AWS does not answer: {error}. Check the network, and the region {self.region}.")
        return UnreachableError(f"The AWS credentials {self.whose} cannot be used: {error}")
