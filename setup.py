"""The build steps that pyproject.toml cannot declare: the bundled top-level directories and the import hook."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

RESOURCE_PACKAGES = {f"mmnmt.bundled.{directory}": directory for directory in ("recipes", "spm", "slurm")}
HOOK_SOURCE = "mmnmt/fairseq_integration/import_hook.py"
HOOK_MODULE = "_mmnmt_import_hook"


class BuildWithImportHook(build_py):
    """Adds the import hook, and the .pth file that loads it, to the root of a wheel or an editable wheel."""

    def run(self) -> None:
        super().run()
        root = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        self.copy_file(HOOK_SOURCE, str(root / f"{HOOK_MODULE}.py"))
        # Python 3.15's .start files would import pkgutil, which adds 10 ms to every start-up.
        (root / f"{HOOK_MODULE}.pth").write_text(f"import {HOOK_MODULE}; {HOOK_MODULE}.install_hook()\n")


setup(
    packages=find_packages(include=["mmnmt", "mmnmt.*"]) + list(RESOURCE_PACKAGES),
    package_dir=RESOURCE_PACKAGES,
    package_data={"": ["*.html", "*.css", "*.js", "py.typed"], **{name: ["*", "*/*"] for name in RESOURCE_PACKAGES}},
    cmdclass={"build_py": BuildWithImportHook},
)
