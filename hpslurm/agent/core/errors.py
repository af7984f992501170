"""The kinds of error. The agent raises them, and the client raises them again as they were."""


class HpslurmError(Exception):
    """The operation failed."""

    exit_status = 1


class InputError(HpslurmError):
    """The request is wrong, and asking again will not help."""

    exit_status = 2


class UnreachableError(HpslurmError):
    """The cluster, or its Slurm controller, does not answer."""

    exit_status = 3


class JobKeyError(InputError):
    """Its arguments are a key of the job, the problem and the fix. The client adds the file and the line."""


class DamagedError(HpslurmError):
    """One of a run's records cannot be read."""


class RefusedError(HpslurmError):
    """sbatch refused the job. The message is Slurm's."""


ERRORS = {kind.__name__: kind for kind in (JobKeyError, RefusedError, InputError, UnreachableError, HpslurmError)}
