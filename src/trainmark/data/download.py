"""Fetching a built-in dataset's files: once, checked against their SHA-256, with retries."""

from pathlib import Path

import pooch
import requests

from trainmark.data.builtin import Builtin, Download
from trainmark.spec.errors import UserError

RETRIES = 2


def download(builtin: Builtin, folder: Path) -> None:
    name = builtin.spec.name
    for wanted in builtin.downloads:
        if failures := _fetch(wanted, folder):
            addresses = ", ".join(each.mirrors[0] + each.file for each in builtin.downloads)
            raise UserError(
                f"{name} needs {wanted.file}, which could not be downloaded "
                f"({'; '.join(failures)}). Get {addresses} on a machine that is online, put "
                f"{'them' if builtin.downloads[1:] else 'it'} in a folder here, and set "
                f"`datasets: {{{name}: {{path: THAT_FOLDER}}}}` in the config."
            )


def _fetch(wanted: Download, folder: Path) -> list[str]:
    """Why each mirror failed, or nothing once one has not."""
    failures = []
    for mirror in wanted.mirrors:
        registry = {wanted.file: f"sha256:{wanted.sha256}"}
        source = pooch.create(folder, mirror, registry=registry, retry_if_failed=RETRIES)
        try:
            source.fetch(wanted.file, progressbar=True)
        except (requests.RequestException, ValueError) as error:
            failures.append(f"{mirror}: {_cause(error)}")
        else:
            return []
    return failures


def _cause(error: Exception) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the transfer was cut off"
    if isinstance(error, requests.exceptions.SSLError):
        return "its certificate could not be verified"
    if isinstance(error, requests.RequestException):
        return "it cannot be reached"
    return "what it sent has the wrong SHA-256 checksum"
