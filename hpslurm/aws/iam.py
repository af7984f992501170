"""What the nodes' role must allow, and whether a role allows it."""

import re
from collections.abc import Iterator
from typing import Any

from ..agent.core.wire import Json
from .account import Account

_INTERFACES = (
    "CreateNetworkInterface", "CreateNetworkInterfacePermission", "DeleteNetworkInterface",
    "DeleteNetworkInterfacePermission", "DescribeNetworkInterfaces", "DetachNetworkInterface", "DescribeVpcs",
    "DescribeDhcpOptions", "DescribeSubnets", "DescribeSecurityGroups",
)  # fmt: skip
_CHANNELS = ("CreateControlChannel", "CreateDataChannel", "OpenControlChannel", "OpenDataChannel")


def role_statements(account: Account, cluster: str, bucket: str) -> list[Json]:
    """AWS's managed policy for nodes, narrowed to this cluster's logs and scripts, and what a VPC needs."""
    partition, number = account.identity
    logs = f"arn:{partition}:logs:{account.region}:{number}:log-group:/aws/sagemaker/Clusters/{cluster}/*"
    allowed = [
        (["logs:CreateLogGroup"], logs),
        (["logs:CreateLogStream", "logs:DescribeLogStreams", "logs:PutLogEvents"], f"{logs}:log-stream:*"),
        (["s3:ListBucket"], f"arn:{partition}:s3:::{bucket}"),
        (["s3:GetObject"], f"arn:{partition}:s3:::{bucket}/hpslurm/{cluster}/*"),
        ([f"ssmmessages:{each}" for each in _CHANNELS], "*"),
        ([f"ec2:{each}" for each in _INTERFACES], "*"),
        (["ec2:CreateTags"], f"arn:{partition}:ec2:{account.region}:{number}:network-interface/*"),
        (["cloudwatch:PutMetricData"], "*"),
    ]
    statements: list[Json] = [{"Effect": "Allow", "Action": actions, "Resource": on} for actions, on in allowed]
    statements[-1]["Condition"] = {"StringEqualsIfExists": {"cloudwatch:namespace": "/aws/sagemaker/Clusters"}}
    return statements


def job_statements(account: Account, bucket: str) -> list[Json]:
    """For storage.sync_to under the bucket's results/, and for images in the account's own ECR."""
    partition, number = account.identity
    allowed = [
        (["s3:PutObject", "s3:GetObject", "s3:AbortMultipartUpload"], f"arn:{partition}:s3:::{bucket}/results/*"),
        (["ecr:GetAuthorizationToken"], "*"),
        (["ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"], f"arn:{partition}:ecr:*:{number}:repository/*"),
    ]
    return [{"Effect": "Allow", "Action": actions, "Resource": on} for actions, on in allowed]


def listed(value: object) -> list[Any]:
    """A policy may give one value in the place of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def statements_of(account: Account, role: str) -> Iterator[Json]:
    for name in account.items("iam", "list_role_policies", RoleName=role):
        policy = account.call("iam", "get_role_policy", RoleName=role, PolicyName=name)
        yield from listed(policy["PolicyDocument"]["Statement"])
    for attached in account.items("iam", "list_attached_role_policies", RoleName=role):
        arn = attached["PolicyArn"]
        current = account.call("iam", "get_policy", PolicyArn=arn)["Policy"]["DefaultVersionId"]
        version = account.call("iam", "get_policy_version", PolicyArn=arn, VersionId=current)
        yield from listed(version["PolicyVersion"]["Document"]["Statement"])


def covers(statement: Json, field: str, value: str) -> bool:
    def fits(pattern: object) -> bool:
        regex = re.escape(str(pattern)).replace(r"\*", ".*").replace(r"\?", ".")
        return bool(re.fullmatch(regex, value, re.IGNORECASE if field == "Action" else 0))

    if field in statement:
        return any(map(fits, listed(statement[field])))
    return not any(map(fits, listed(statement.get(f"Not{field}"))))


def allows(statements: list[Json], action: str, resource: str) -> bool:
    """Conditions are taken to be in the role's favour, and so is any resource where `*` is asked for."""
    about = [each for each in statements if covers(each, "Action", action)]
    if any(
        each["Effect"] == "Deny" and "Condition" not in each and covers(each, "Resource", resource) for each in about
    ):
        return False
    return any(each["Effect"] == "Allow" and (resource == "*" or covers(each, "Resource", resource)) for each in about)
