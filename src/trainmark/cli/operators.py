"""The commands for a cluster's operators."""

import typer

commands = typer.Typer()
