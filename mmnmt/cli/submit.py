"""`mmnmt submit`: submit a recipe as a SLURM job, and print the job ID."""

import difflib
import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn

from mmnmt.cli import train
from mmnmt.errors import UserError
from mmnmt.launch.recipe import Flags, build_training_flags, format_flags
from mmnmt.launch.slurm import SCRIPT_FILE, read_site_config, render_job_script, submit_job

logger = logging.getLogger(__name__)

# The sbatch options with a value that are also flags of this command. A site file can set any other.
SBATCH_OPTIONS = (
    "account", "partition", "qos", "time", "time-min", "signal", "constraint", "reservation", "nodelist", "exclude",
    "gres", "cpus-per-task", "cpus-per-gpu", "mem", "mem-per-cpu", "mem-per-gpu", "job-name", "comment", "dependency",
    "begin", "mail-type", "mail-user",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    train.add_arguments(parser)
    add = parser.add_argument
    add("--nodes", type=int, default=1, metavar="N", help="number of nodes (default: 1)")
    add("--gpus-per-node", type=int, default=1, metavar="N", help="0 trains on CPUs, one rank per node (default: 1)")
    add("--site", default="default", help="a YAML file of sbatch options, modules and environment variables")
    add = parser.add_argument_group("sbatch options", "These override the site file; see `man sbatch`.").add_argument
    for name in SBATCH_OPTIONS:
        add(f"--{name}", dest=f"sbatch:{name}", default=SUPPRESS, metavar="VALUE")
    add("--exclusive", dest="sbatch:exclusive", default=SUPPRESS, action="store_const", const="true")
    add("--array", dest="sbatch:array", default=SUPPRESS, help=SUPPRESS)  # parsed only to be rejected with a reason


def run_command(arguments: Namespace) -> None:
    flags = build_training_flags(arguments.recipe, arguments.out, arguments.fairseq_flags)
    options = {name.removeprefix("sbatch:"): value for name, value in vars(arguments).items() if "sbatch:" in name}
    site = read_site_config(arguments.site, options)
    script = render_job_script(arguments.data, arguments.out, flags, site, arguments.nodes, arguments.gpus_per_node)
    # With `gres`, the script does not know the GPU count. With `dependency`, another job may write the parent model.
    world_size = arguments.nodes * max(arguments.gpus_per_node, 1)
    if "gres" not in site.options and flags.get("--distributed-world-size", [str(world_size)]) != [str(world_size)]:
        raise UserError(f"--distributed-world-size differs from the job's {world_size} ranks; remove it")
    for path in () if "dependency" in site.options else flags.get("--finetune-from-model", ()):
        if not Path(path).exists():
            raise UserError(f"--finetune-from-model {path} does not exist")
    logging.disable(logging.WARNING)  # the log would describe the login node's hardware
    try:
        validate_training_flags(arguments.data, flags, world_size)
    finally:
        logging.disable(logging.NOTSET)
    if arguments.dry_run:
        print(script, end="")
        return
    job_id = submit_job(script, arguments.out)
    logger.info("submitted %s as job %s", arguments.out / SCRIPT_FILE, job_id)
    print(job_id)


def validate_training_flags(data_directory: Path, flags: Flags, world_size: int) -> None:
    """Raise `UserError` if fairseq-train would reject `flags` while it parses them or sets up the task.

    This runs on a login node, so the model is built on the meta device, and nothing is written.
    """
    import torch
    from fairseq import options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    from mmnmt.tasks.translation import MultilingualTask  # the import installs mmnmt's argument checks

    parser = options.get_training_parser()

    def raise_parser_error(message: str) -> NoReturn:
        valid_flags = parser._option_string_actions
        unknown_flags = [flag for flag in flags if flag not in valid_flags and message.startswith("unrecognized")]
        matches = [match for flag in unknown_flags for match in difflib.get_close_matches(flag, valid_flags, 1, 0.85)]
        hint = (
            f"did you mean {', '.join(matches)}?" if matches else "see `fairseq-train --help` and `mmnmt submit --help`"
        )
        raise UserError(f"{message}; {hint}")

    parser.error = raise_parser_error  # the default prints fairseq's whole usage text and exits
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(parser, [str(data_directory), *format_flags(flags)])
    )
    if tasks.TASK_REGISTRY[cfg.task._name] is not MultilingualTask:
        return
    cfg.distributed_training.distributed_world_size = world_size
    task = tasks.setup_task(cfg.task)
    with torch.device("meta"):
        task.build_model(cfg.model)
    task.build_criterion(cfg.criterion)
    for split in () if cfg.dataset.disable_validation else cfg.dataset.valid_subset.split(","):
        task.load_dataset(split, epoch=1)
    task.configure_training(cfg, lambda: 0.0)
