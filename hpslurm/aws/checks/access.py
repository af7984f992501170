"""Rules on the nodes' role and the bucket of their scripts."""

import json
import shlex

from ...agent.core.wire import Json
from .. import iam
from ..survey import MissingError, Survey
from .rule import Problems, rule


def _role(survey: Survey, arn: str) -> Json:
    if (owner := arn.split(":")[4]) != survey.account.identity.number:
        raise MissingError(
            f"The role is in account {owner}, but these credentials are for {survey.account.identity.number}."
        )
    found = survey.account.find("iam", "get_role", "NoSuchEntity", RoleName=arn.rpartition("/")[2])
    if not found or found["Role"]["Arn"] != arn:
        raise MissingError(f"There is no role {arn}." + (f" There is {found['Role']['Arn']}." if found else ""))
    return dict(found["Role"])


def _policy(statements: list[Json]) -> str:
    return shlex.quote(json.dumps({"Version": "2012-10-17", "Statement": statements}, separators=(",", ":")))


@rule("The role exists, and SageMaker may take it.")
def role(survey: Survey) -> Problems:
    if not survey.cluster.role:
        return
    try:
        found = _role(survey, survey.cluster.role)
    except MissingError as error:
        yield "error", "role", str(error), "Correct it, or leave role out to have one made."
        return
    statements = iam.listed(found["AssumeRolePolicyDocument"]["Statement"])
    principal = {"Service": "sagemaker.amazonaws.com"}
    trusted = [
        each.get("Principal")
        for each in statements
        if each["Effect"] == "Allow" and iam.covers(each, "Action", "sts:AssumeRole")
    ]
    if not any(isinstance(each, dict) and principal["Service"] in iam.listed(each.get("Service")) for each in trusted):
        trust = {"Effect": "Allow", "Principal": principal, "Action": "sts:AssumeRole"}
        command = f"iam update-assume-role-policy --role-name {found['RoleName']}"
        command += f" --policy-document {_policy([*statements, trust])}"
        message = f"Role {found['RoleName']} does not trust {principal['Service']}."
        yield "error", "role", message, f"Run: {survey.account.command(command)}"


@rule("The role allows what the nodes need.")
def role_permissions(survey: Survey) -> Problems:
    if not survey.cluster.role:
        return
    name = _role(survey, survey.cluster.role)["RoleName"]
    granted = list(iam.statements_of(survey.account, name))
    needed = iam.role_statements(survey.account, survey.cluster.name, survey.bucket)
    lacking = [
        action for each in needed for action in each["Action"] if not iam.allows(granted, action, each["Resource"])
    ]
    if lacking:
        # The whole policy, since it replaces an earlier one of the same name.
        command = f"iam put-role-policy --role-name {name} --policy-name hpslurm-{survey.cluster.name}"
        command += f" --policy-document {_policy(needed)}"
        message = f"Role {name} does not allow {', '.join(lacking)}."
        if any(action.startswith("s3:") for action in lacking) and not survey.bucket.startswith("sagemaker-"):
            message += f" AWS's managed policy reads only buckets named sagemaker-*, not {survey.bucket}."
        is_vital = any(action.startswith(("s3:", "ec2:", "ssmmessages:")) for action in lacking)
        yield "error" if is_vital else "warning", "role", message, f"Run: {survey.account.command(command)}"


@rule("The bucket is in order.")
def bucket(survey: Survey) -> Problems:
    if not survey.cluster.bucket and "Bucket" in survey.stack_resources:
        return
    account, name = survey.account, survey.bucket
    found = account.find("s3", "head_bucket", "404", Bucket=name)
    if not survey.cluster.bucket:
        if found:
            yield "error", "", f"Bucket {name} is left from an earlier stack.", f"Add 'bucket: {name}' to use it."
    elif not found:
        yield "error", "bucket", f"There is no bucket {name}.", f"Run: {account.command(f's3 mb s3://{name}')}"
    elif (region := found.get("BucketRegion", account.region)) != account.region:
        message = f"Bucket {name} is in {region}, which an S3 endpoint in {account.region} does not reach."
        yield "warning", "bucket", message, "Use one in the cluster's region, or leave bucket out to have one made."
