"""Unpacking zip and tar archives. Only plain files are written, and only inside the folder."""

import errno
import gzip
import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from trainmark.data.limits import check_count, check_size
from trainmark.spec.errors import UserError

DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


def unpack(archive: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    try:
        (_untar if tarfile.is_tarfile(archive) else _unzip)(archive, folder)
    except (*DAMAGED, zipfile.BadZipFile, tarfile.TarError, UnicodeDecodeError, OSError) as error:
        # bz2 raises an OSError with no number, and a bad offset in a zip gives EINVAL.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        with archive.open("rb") as stream:
            raise UserError(
                "it is a web page, not an archive. Download the file that it links to."
                if stream.read(1) == b"<"
                else f"it is damaged or cut short ({error}). Copy or download it again."
            ) from error
    except RuntimeError as error:  # zipfile's way to refuse a password or a compression method
        raise UserError(f"it cannot be unpacked ({error}). Unpack it yourself.") from error


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as bundle:
        members = [member for member in bundle.infolist() if not member.filename.endswith("/")]
        check_count("the archive", len(members))
        check_size("the archive", sum(member.file_size for member in members), folder)
        for member in members:
            member.filename = _inside(member.filename)
        bundle.extractall(folder, members)


def _untar(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as bundle:
        bundle.extraction_filter = getattr(tarfile, "data_filter", None)  # not in Debian 12's
        declared = 0
        for count, member in enumerate(bundle, 1):
            declared += member.size
            check_count("the archive", count)
            check_size("the archive", declared)
            check_size(member.name, member.size, folder)
            if member.isfile():
                member.name = _inside(member.name)
                bundle.extract(member, folder, set_attrs=False)
            elif not member.isdir():
                raise UserError(
                    f"its member {member.name!r} is a link or a device. Unpack the archive "
                    "yourself if you trust it, and set path to the folder."
                )
        # tarfile takes a cut between two members for the end, and stops before the checksum.
        bundle.fileobj.seek(bundle.offset)
        if not bundle.fileobj.read(1 << 24).startswith(bytes(tarfile.BLOCKSIZE)):
            raise EOFError("it has no end mark")


def _inside(name: str) -> str:
    """The libraries would rename such a member in silence, and keep the backslashes of Windows."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise UserError(f"its member {name!r} lies outside the archive's folder. Do not use it.")
    return str(path)
