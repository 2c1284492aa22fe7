"""A build hook for `pip install -e .`, which would otherwise install copies of the scripts."""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EditableHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """The checkout goes on the path, and `protoseq` is a package that points at it."""
        if version == "editable":
            self._folder = tempfile.TemporaryDirectory()
            package = Path(self._folder.name, "__init__.py")
            package.write_text(f"__path__ = [{self.root!r}]\n", encoding="utf-8")
            build_data["force_include_editable"] = {str(package): "protoseq/__init__.py"}
