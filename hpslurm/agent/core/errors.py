"""The three kinds of error. The agent raises them, and the client raises them again as they were."""


class HpslurmError(Exception):
    """The operation failed."""

    exit_status = 1


class InputError(HpslurmError):
    """The request is wrong, and asking again will not help."""

    exit_status = 2


class UnreachableError(HpslurmError):
    """The cluster, or its Slurm controller, does not answer."""

    exit_status = 3


ERROR_OF_STATUS = {kind.exit_status: kind for kind in (HpslurmError, InputError, UnreachableError)}
