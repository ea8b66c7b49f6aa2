"""`teletensor token`: edits a token file. A server that uses the file follows it at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from teletensor_proto.errors import format_bytes, shown

from .. import token_file
from ..token_file import TokenFileError
from .options import fail, option, parse_size

app = typer.Typer(no_args_is_help=True, help="Create, list and revoke the tokens of tenants.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant.")]
File = Annotated[Path, option("token-file", "The file that the server is given.", metavar="FILE")]


@app.command()
def create(
    name: Name,
    path: File,
    quota: Annotated[
        int | None,
        typer.Option(
            parser=parse_size, metavar="SIZE", help="Its memory on each device, such as 8GiB. By default no limit."
        ),
    ] = None,
    weight: Annotated[float, typer.Option(help="Its share of a busy device, from 0.001 to 1000.")] = 1.0,
    admin: Annotated[bool, typer.Option("--admin", help="Let it see every tenant's metrics and status.")] = False,
) -> None:
    """Add a tenant, and print its token. The file keeps only a hash, so the token cannot be shown again."""
    token = token_file.new_token()
    fields = {"name": name, "sha256": token_file.digest(token), "quota": quota, "weight": weight, "admin": admin}
    try:
        grant = token_file.grant_from(fields)
        with token_file.editing(path, create=True) as grants:
            if any(each.name == name for each in grants):
                fail(f"{shown(name)} has a token already; revoke that first, or edit its terms in {path}")
            grants.append(grant)
    except (TokenFileError, ValueError) as error:
        fail(error)
    print(token)


@app.command("list")
def list_tokens(path: File) -> None:
    """Show each tenant and its terms."""
    try:
        grants = token_file.read(path)
    except TokenFileError as error:
        fail(error)
    rows = [("NAME", "QUOTA", "WEIGHT", "ADMIN")]
    for grant in grants:
        name = grant.name if grant.name.isprintable() else repr(grant.name)
        quota = format_bytes(grant.quota) if grant.quota else "none"
        rows.append((name, quota, f"{grant.weight:g}", "yes" if grant.admin else "no"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        print(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


@app.command()
def revoke(name: Name, path: File) -> None:
    """Remove a token, by its tenant's name or by itself. The tenant's sessions end, and what it has published stays."""
    try:
        with token_file.editing(path) as grants:
            kept = [each for each in grants if each.name != name and each.sha256 != token_file.digest(name)]
            if kept == grants and name.startswith(token_file.PREFIX):
                fail(f"that token is not in {path}")
            if kept == grants:
                fail(f"{shown(name)} has no token in {path}; `teletensor token list` shows who has")
            grants[:] = kept
    except TokenFileError as error:
        fail(error)
