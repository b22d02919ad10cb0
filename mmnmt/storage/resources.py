"""Locates the recipes and templates that are distributed with the package."""

from pathlib import Path

from mmnmt.errors import UserError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]


def get_resource_directory(name: str) -> Path:
    """Return the directory `recipes`, `spm` or `slurm`: inside the package in a wheel, next to it in a checkout."""
    installed_directory = PACKAGE_DIRECTORY / "bundled" / name
    return installed_directory if installed_directory.is_dir() else PACKAGE_DIRECTORY.parent / name


def find_yaml(name_or_path: str, resource_directory: str) -> Path:
    """Return `name_or_path` if it is a file, otherwise the built-in YAML file of that name in `resource_directory`."""
    if Path(name_or_path).is_file():
        return Path(name_or_path)
    built_in = {path.stem: path for path in sorted(get_resource_directory(resource_directory).glob("*.yaml"))}
    if name_or_path not in built_in:
        raise UserError(
            f"{name_or_path} is not a file or a built-in name; give a path or one of: {', '.join(built_in)}"
        )
    return built_in[name_or_path]
