"""SLURM jobs: site files, the sbatch script of a training run, and its submission."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from mmnmt.errors import UserError
from mmnmt.launch.recipe import Flags, build_training_command, format_flags, read_yaml_mapping
from mmnmt.launch.signals import STALLED, STOPPED, USER_ERROR
from mmnmt.storage.resources import find_yaml, get_resource_directory

SCRIPT_FILE = "job.sbatch"
# sbatch options that are derived from --nodes and --gpus-per-node.
DERIVED_OPTIONS = ("nodes", "ntasks", "ntasks-per-node", "gpus-per-node")
# sbatch accepts at most one option of each group.
MUTUALLY_EXCLUSIVE_OPTIONS = ({"cpus-per-task", "cpus-per-gpu"}, {"mem", "mem-per-cpu", "mem-per-gpu"})
# A requeued job runs the same command, so these flags would discard its progress on every requeue.
RESTARTING_FLAGS = ("--restore-file", "--reset-optimizer", "--reset-dataloader", "--reset-lr-scheduler", "--no-save")


@dataclass(frozen=True)
class SiteConfig:
    """The settings that one cluster needs in every job."""

    options: dict[str, str]  # long sbatch option, without dashes -> value; "true" for no value, "false" to omit it
    setup: list[str]  # shell commands, run before everything else
    modules: list[str]  # arguments of `module load`
    environment: dict[str, str]  # exported variables
    path_prefixes: dict[str, str]  # variable -> colon-separated directories to prepend to its inherited value


def read_site_config(name_or_path: str, overrides: Mapping[str, str]) -> SiteConfig:
    """Read and validate a site file, given by path or by the name of a bundled one.

    `overrides` are sbatch options from the command line, which replace those of the file that they conflict with.
    """
    path = find_yaml(name_or_path, "slurm")
    mapping = {name.replace("_", "-"): value for name, value in read_yaml_mapping(path).items()}
    setup = _parse_list(mapping.pop("setup", ""), "\n", f"{path}: setup")
    for command in setup:
        if (result := subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)).returncode:
            raise UserError(f"{path}: setup command {command!r} is not valid bash ({' '.join(result.stderr.split())})")
    modules = _parse_list(mapping.pop("modules", ""), None, f"{path}: modules")
    environment = _parse_variables(mapping.pop("environment", ""), f"{path}: environment")
    path_prefixes = _parse_variables(mapping.pop("prepend-path", ""), f"{path}: prepend-path")
    # An empty entry of a search path means the working directory.
    if any("" in prefix.split(":") for prefix in path_prefixes.values()):
        raise UserError(f"{path}: prepend-path must not contain an empty directory name, got {path_prefixes!r}")
    for name, value in mapping.items():
        if not re.fullmatch(r"[a-z][a-z-]*", name) or not isinstance(value, str) or not value:
            raise UserError(f"{path}: {name!r} must be the long name of an sbatch option, with one value")
        if name in DERIVED_OPTIONS:
            raise UserError(f"{path}: {name} is derived from --nodes and --gpus-per-node; remove it")
    return SiteConfig(_merge_options(mapping, overrides), setup, modules, environment, path_prefixes)


def _parse_list(value: object, separator: str | None, description: str) -> list[str]:
    """Return the non-empty entries of `value`: a YAML list of strings, or one string to split at `separator`."""
    entries = value.split(separator) if isinstance(value, str) else value
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise UserError(f"{description} must be a list of strings, got {value!r}")
    return [entry for entry in entries if entry.strip()]


def _parse_variables(value: object, description: str) -> dict[str, str]:
    variables = value or {}
    if not isinstance(variables, dict) or not all(
        re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) and isinstance(text, str) for name, text in variables.items()
    ):
        raise UserError(f"{description} must be a mapping of the form `VARIABLE: value`, got {value!r}")
    return variables


def _merge_options(options: dict[str, str], overrides: Mapping[str, str]) -> dict[str, str]:
    overridden_names = {name for name, value in overrides.items() if value != "false"}
    replaced_names = {name for group in MUTUALLY_EXCLUSIVE_OPTIONS if group & overridden_names for name in group}
    if "exclusive" in overridden_names:
        replaced_names.add("cpus-per-task")  # which would restrict the tasks to a part of the exclusive node
    options = {name: value for name, value in options.items() if name not in replaced_names} | dict(overrides)
    names = {name for name, value in options.items() if value != "false"}
    for group in MUTUALLY_EXCLUSIVE_OPTIONS:
        if len(group & names) > 1:
            raise UserError(f"the sbatch options {' and '.join(sorted(group & names))} are mutually exclusive")
    # sbatch also accepts abbreviated option names, and reads this option from the environment.
    if names & {"ar", "arr", "arra", "array"} or os.environ.get("SBATCH_ARRAY_INX"):
        raise UserError(
            "job arrays (--array, SBATCH_ARRAY_INX) are not supported, because their tasks would share one run "
            "directory; run `mmnmt submit` once for each --out"
        )
    return options


def render_job_script(
    data_directory: Path, run_directory: Path, flags: Flags, site: SiteConfig, node_count: int, gpus_per_node: int
) -> str:
    """Return an sbatch script that runs fairseq-train with `flags`, and requeues itself until training is complete.

    The job has one task per GPU. With `gpus_per_node` 0 it trains on CPUs, with one task per node.
    """
    if node_count < 1 or gpus_per_node < 0:
        raise UserError(f"--nodes must be >= 1 and --gpus-per-node >= 0, got {node_count} and {gpus_per_node}")
    for name in RESTARTING_FLAGS:
        if name in flags:
            raise UserError(
                f"{name} would discard the run's progress on every requeue; "
                "remove it (--finetune-from-model initializes the weights from another run)"
            )
    run_directory = run_directory.absolute()
    if "\\" in str(run_directory):
        raise UserError(f"--out must not contain a backslash, which SLURM removes from the log path: {run_directory}")
    options = {
        "job-name": run_directory.name,
        "nodes": str(node_count),
        "ntasks-per-node": str(max(gpus_per_node, 1)),
        # Some clusters require GPUs to be requested with `gres` instead.
        "gpus-per-node": str(gpus_per_node) if gpus_per_node and "gres" not in site.options else "false",
        "output": str(run_directory).replace("%", "%%") + "/slurm-%j.log",
        "open-mode": "append",
        "requeue": "true",
        "signal": "USR1@300",
        **site.options,
    }
    flags = flags if gpus_per_node else flags | {"--cpu": []}
    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters.update(quote=shlex.quote, join_arguments=shlex.join)
    return templates.from_string((get_resource_directory("slurm") / SCRIPT_FILE).read_text(encoding="utf-8")).render(
        options=[_format_option(name, value) for name, value in options.items() if value != "false"],
        run_directory=str(run_directory),
        site=site,
        command_lines=[build_training_command(data_directory, {}), *(format_flags({f: flags[f]}) for f in flags)],
        stopped=STOPPED,
        stalled=STALLED,
        user_error=USER_ERROR,
    )


def _format_option(name: str, value: str) -> str:
    """Format one `#SBATCH` option. sbatch has its own quoting rules, and a line break would end the shell comment."""
    if not value.isprintable():
        raise UserError(f"sbatch option --{name} must not contain a line break or control character, got {value!r}")
    if value == "true":
        return f"--{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"--{name}={value}"


def submit_job(script: str, run_directory: Path) -> str:
    """Write `script` to `run_directory`, submit it with sbatch, and return the job ID."""
    path = run_directory.absolute() / SCRIPT_FILE
    run_directory.mkdir(parents=True, exist_ok=True)
    path.write_text(script, encoding="utf-8")
    try:
        result = subprocess.run(["sbatch", "--parsable", str(path)], capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError(f"sbatch is not on the PATH; submit {path} from a login node, or use `mmnmt train`") from None
    if result.returncode != 0:
        raise UserError(f"sbatch rejected {path} ({' '.join(result.stderr.split())}); check the sbatch options")
    return result.stdout.strip().partition(";")[0]  # the output is JOB_ID or JOB_ID;CLUSTER
