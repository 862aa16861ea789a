"""Runs a command inside the test's own process, which is quickest where no signal is involved."""

import contextlib
import io
import json
from dataclasses import dataclass

from sealrun.cli.app import main


@dataclass
class Output:
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def command(*arguments, status=0):
    stdout, stderr, found = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            found = exit.code
    assert found == status, f"exit {found}\n{stderr.getvalue()}"
    return Output(stdout.getvalue(), stderr.getvalue())
