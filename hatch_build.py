"""Notes in a wheel the commit that it is built from, for runs to record."""

import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        if not Path(self.root, ".git").exists():
            return
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            found = subprocess.run(describe, cwd=self.root, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return
        note = Path(self._folder.name, "commit")
        note.write_bytes(found.stdout.strip())
        build_data["extra_metadata"][str(note)] = "commit"

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()
