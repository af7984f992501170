"""Service quotas, and how much of them the account's clusters use."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ..agent.core.errors import HpslurmError
from .account import Account
from .live import LiveCluster

FOR_CLUSTERS = " for cluster usage"  # after an instance type


class Quota(NamedTuple):
    service: str
    name: str
    code: str
    value: int


class Quotas:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._list = cache(self._read)  # since a list has no filter, and runs to many pages

    def _read(self, operation: str, service: str) -> dict[str, Quota]:
        return {
            each["QuotaName"]: Quota(service, each["QuotaName"], each["QuotaCode"], int(each.get("Value", 0)))
            for each in self._account.items("service-quotas", operation, ServiceCode=service, MaxResults=100)
        }

    def applied(self, service: str = "sagemaker") -> dict[str, Quota]:
        """Leaves out those that have only their default."""
        return self._list("list_service_quotas", service)

    def defaults(self, service: str = "sagemaker") -> dict[str, Quota]:
        return self._list("list_aws_default_service_quotas", service)

    def find(self, name: str, service: str = "sagemaker") -> Quota | None:
        return self.applied(service).get(name) or self.defaults(service).get(name)

    def request(self, quota: Quota, value: int) -> str:
        """The request's status."""
        request = {"ServiceCode": quota.service, "QuotaCode": quota.code, "DesiredValue": float(value)}
        made = self._account.find(
            "service-quotas", "request_service_quota_increase", "ResourceAlreadyExistsException", **request
        )
        if not made:
            raise HpslurmError(f"A request for '{quota.name}' is open already. See it in the Service Quotas console.")
        return str(made["RequestedQuota"]["Status"])


def instances_in_use(clusters: Iterable[LiveCluster]) -> Counter[str]:
    """Without those of training plans, which have quotas of their own."""
    used: Counter[str] = Counter()
    for group in (group for live in clusters for group in live.groups.values()):
        if "InstanceType" in group and not group.get("TrainingPlanArn"):
            used[group["InstanceType"]] += group.get("TargetCount", 0)
    return used
