"""The command that each task runs, for each launcher, as lines of words that are ready for bash."""

from ..spec import options, words
from ..spec.words import Word
from .plan import Plan
from .quoting import shell_word

Lines = list[list[str]]

_RENDEZVOUS_SECONDS = 900  # one node's 'setup' may take far longer than another's
_ACCELERATE_MODES = {"--multi-gpu", "--use-fsdp", "--use-deepspeed", "--use-megatron-lm", "--config-file", "--cpu"}


def _quoted(command: list[Word]) -> list[str]:
    return [shell_word(word) for word in command]


def _torchrun(plan: Plan, program: list[Word], extra: list[Word]) -> Lines:
    names_interpreter = words.is_python(program[0]) and words.literal(program[0]) not in ("python", "python3")
    torchrun = [shell_word(program[0]), "-m", "torch.distributed.run"] if names_interpreter else ["torchrun"]
    # is_host is given because c10d's own guess compares host names, and can leave no node as the host.
    settings = f"is_host=$((NODE_RANK == 0)),read_timeout={_RENDEZVOUS_SECONDS},join_timeout={_RENDEZVOUS_SECONDS}"
    return [
        [*torchrun, '--nnodes="$NNODES"', '--nproc-per-node="$PROCESSES_PER_NODE"', "--max-restarts=0"],
        ["--rdzv-backend=c10d", '--rdzv-endpoint="$MASTER_ADDR:$MASTER_PORT"', '--local-addr="$NODE_ADDR"'],
        ['--rdzv-id="$SLURM_JOB_ID-$HPSLURM_ATTEMPT"'],
        [f'--rdzv-conf="{settings}"'],
        _quoted(extra),
    ]


def _accelerate(plan: Plan, extra: list[Word]) -> Lines:
    given = {options.name_of(word) for word in extra}
    # Despite its name, --multi_gpu is accelerate's only way to start several processes on CPUs too.
    mode = ["--multi_gpu"] if plan.ranks > 1 and not given & _ACCELERATE_MODES else []
    if given & {"--use-deepspeed", "--config-file"}:
        mode += ["--deepspeed_multinode_launcher=standard"]  # its default logs in to the nodes with pdsh
    return [
        ["accelerate", "launch", '--num_machines="$NNODES"', '--num_processes="$WORLD_SIZE"', *mode],
        ['--machine_rank="$NODE_RANK"', '--main_process_ip="$MASTER_ADDR"', '--main_process_port="$MASTER_PORT"'],
        _quoted(extra),
    ]


def command_lines(plan: Plan) -> Lines:
    job = plan.job
    if job.script:
        return [["launch", "job_script"]]
    program = words.command_words(job.command or [])
    prefix = _quoted(words.command_words(job.launcher_prefix))
    if plan.launcher in ("srun", "none"):
        interpreter = ["python3"] if words.literal(program[0]).lower().endswith(".py") else []
        return [["launch", *prefix, *interpreter, *_quoted(program)]]
    extra = words.option_words(job.launcher_args)
    first, *rest = _torchrun(plan, program, extra) if plan.launcher == "torchrun" else _accelerate(plan, extra)
    start = [["launch_ranks", *prefix], first] if prefix else [["launch_ranks", *first]]
    return [*start, *rest, ["--", *_quoted(program)]]
