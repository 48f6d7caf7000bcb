"""Fixtures for tests that read and write files."""

import io
import json

import pytest
import torch
from click.testing import CliRunner

from lrd.ctl.commands import schedules


@pytest.fixture
def write(tmp_path):
    """Save text, bytes or (as JSON) data, and return the path."""

    def write(content, name="schedule.yaml"):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def cli_runner():
    """One that keeps stderr apart. From click 8.2 on they all do, and the option is gone."""
    return CliRunner(mix_stderr=False) if hasattr(CliRunner(), "mix_stderr") else CliRunner()


@pytest.fixture
def command():
    """Run `preview` or `convert` in this process. A refusal is raised."""

    def command(name, *arguments):
        words = [str(argument) for argument in arguments]
        result = cli_runner().invoke(getattr(schedules, name), words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return command


@pytest.fixture
def through_a_file():
    """A checkpoint as it comes back from disk."""

    def through_a_file(state):
        buffer = io.BytesIO()
        torch.save(state, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)

    return through_a_file
