"""Hold a request to botocore's model, with the enums, patterns and limits that botocore leaves to the server."""

from functools import cache

import botocore.loaders
import botocore.model
import regex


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
        and ("pattern" not in limits or regex.fullmatch(limits["pattern"], value))
    )
    if not is_valid or (shape.type_name == "structure" and not set(shape.required_members) <= set(value)):
        raise Refusal("ValidationException", f"{value!r} is not a valid {shape.name}")
    if shape.type_name == "structure":
        for name, member in value.items():
            check(shape.members[name], member)
    elif shape.type_name in ("list", "map"):
        for member in value if shape.type_name == "list" else value.values():
            check(shape.member if shape.type_name == "list" else shape.value, member)


def paged(items, key, request, size):
    start = int(request.get("NextToken", 0))
    end = start + min(size, request.get("MaxResults", size))
    return {key: items[start:end]} | ({"NextToken": str(end)} if items[end:] else {})
