"""Rules on the nodes' role and the bucket of their scripts."""

import json
import shlex

from .. import iam
from ..survey import MissingError, Survey
from .rule import Problems, rule


def _role(survey: Survey, arn: str) -> tuple[str, list[iam.Statement]]:
    """Its name, and the statements of its trust policy."""
    if (owner := arn.split(":")[4]) != (caller := survey.account.identity.number):
        raise MissingError(f"The role is in account {owner}, but these credentials are for {caller}.")
    found = survey.account.find("iam", "get_role", "NoSuchEntity", RoleName=arn.rpartition("/")[2])
    if not found or found["Role"]["Arn"] != arn:
        raise MissingError(f"There is no role {arn}." + (f" There is {found['Role']['Arn']}." if found else ""))
    return found["Role"]["RoleName"], iam.listed(found["Role"]["AssumeRolePolicyDocument"]["Statement"])


def _policy(statements: list[iam.Statement]) -> str:
    return shlex.quote(json.dumps(iam.policy(*statements), separators=(",", ":")))


@rule("The role exists, and SageMaker may take it.")
def role(survey: Survey) -> Problems:
    if not survey.cluster.role:
        return
    try:
        name, statements = _role(survey, survey.cluster.role)
    except MissingError as error:
        yield "error", "role", str(error), "Correct it, or leave role out to have one made."
        return
    allowing = [each for each in statements if each["Effect"] == "Allow"]
    trusted = [each.get("Principal") for each in allowing if iam.covers(each, "Action", "sts:AssumeRole")]
    if not any(isinstance(each, dict) and iam.SAGEMAKER in iam.listed(each.get("Service")) for each in trusted):
        document = _policy([*statements, iam.TRUST])
        command = f"iam update-assume-role-policy --role-name {name} --policy-document {document}"
        yield "error", "role", f"Role {name} does not trust {iam.SAGEMAKER}.", f"Run: {survey.account.command(command)}"


@rule("The role allows what the nodes need.")
def role_permissions(survey: Survey) -> Problems:
    if not survey.cluster.role:
        return
    name, _ = _role(survey, survey.cluster.role)
    granted = list(iam.statements_of(survey.account, name))
    needed = iam.role_statements(survey.account, survey.cluster.name, survey.bucket)
    wanted = [(action, str(each["Resource"])) for each in needed for action in iam.listed(each["Action"])]
    if lacking := [action for action, resource in wanted if not iam.allows(granted, action, resource)]:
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
