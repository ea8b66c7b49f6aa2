"""Token files, made by the command that users run."""

from typer.testing import CliRunner

from teletensor_service.cli import app


def token_command(path, *arguments):
    return CliRunner().invoke(app, ["token", *arguments, "--token-file", str(path)])


def create_token(path, name, *flags):
    result = token_command(path, "create", name, *flags)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()
