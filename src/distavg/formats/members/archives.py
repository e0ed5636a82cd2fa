"""Checkpoints whose members lie in a zip or a tar, as stable-baselines3 and NeMo save them."""

import posixpath
import zipfile
from collections.abc import Callable

from distavg import storage
from distavg.errors import FormatError
from distavg.formats import zip_archive
from distavg.formats.base import FileFormat
from distavg.formats.checkpoint import Checkpoint, Extents, Need
from distavg.formats.contents import Contents
from distavg.formats.footprint import check_tensor_count
from distavg.formats.headers import Window, truncated
from distavg.formats.layout import FileLayout, Layout, RecordText, deferred, size_of
from distavg.formats.members.form import WEIGHT_FILE, MembersForm
from distavg.storage import File, manifest

_BLOCK = 512  # Of a tar.


def _read(window: Window, format_name: str, files: dict[str, File], extents: Extents) -> Checkpoint:
    from distavg.formats.members import reading

    return reading.read(
        MembersForm(window.file.path, format_name, needs_every_member=True), files, extents, Need.WEIGHTS
    )


def _read_zip(window: Window, extents: Extents, _: int) -> Checkpoint:
    archive, directory = window.file, zip_archive.Archive(window)
    infos = {name: info for name, info in directory.infos.items() if not info.is_dir()}
    if not any(map(WEIGHT_FILE.fullmatch, infos)):
        infos = {}  # It is no checkpoint, and may be compressed or large.
    if any(info.compress_type != zipfile.ZIP_STORED for info in infos.values()):
        raise FormatError(
            f"{archive.path} is compressed, so it cannot be streamed. "
            "Unzip it, and pack its files again with `zip -0`."
        )
    files = {
        posixpath.normpath(name): storage.member_of(archive, name, *directory.locate(name)) for name in infos
    }
    return _read(window, ZIP.name, files, extents)


def _read_tar(window: Window, extents: Extents, _: int) -> Checkpoint:
    import tarfile  # Few runs need it.

    archive = window.file
    files: dict[str, File] = {}
    try:
        with tarfile.open(fileobj=window, mode="r:") as directory:
            for info in directory:
                check_tensor_count(archive.path, len(files))
                name = posixpath.normpath(info.name)
                if info.islnk() and (target := posixpath.normpath(info.linkname)) in files:
                    files[name] = files[target]
                elif info.isreg() and not info.issparse():
                    files[name] = storage.member_of(archive, name, info.offset_data, info.size)
                elif not info.isdir():
                    raise FormatError(
                        f"{archive.path}: {name} is a link or a special file. Pack it with `tar -h`."
                    )
            is_whole = directory.offset + _BLOCK <= window.size  # A tar ends in blocks of zeros.
    except tarfile.TarError:
        is_whole = False
    if not is_whole:
        raise truncated(archive.path)
    return _read(window, TAR.name, files, extents)


def _tar_layout(members: dict[str, FileLayout]) -> FileLayout:
    import tarfile

    items: FileLayout = []
    for name, content in members.items():
        info = tarfile.TarInfo(f"./{name}")
        info.size = size_of(content)
        items += (info.tobuf(tarfile.PAX_FORMAT), *content, bytes(-info.size % _BLOCK))
    return [*items, bytes(2 * _BLOCK)]


def _packing(
    pack: Callable[[dict[str, FileLayout]], FileLayout],
) -> Callable[[str, Contents, RecordText], Layout]:
    def lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
        from distavg.formats.members import writing

        layout = writing.lay_out(path, contents, record)
        layout.files = {"": pack(layout.files | {manifest.NAME: [deferred(lambda: record.text().encode())]})}
        return layout

    return lay_out


ZIP = FileFormat(
    name="zip archive",
    detect=lambda head: head.startswith(zip_archive.MAGIC),
    read=_read_zip,
    lay_out=_packing(zip_archive.file_layout),
    suffixes=(".zip",),
    is_archive=True,
)
TAR = FileFormat(
    name="tar archive",
    detect=lambda head: head[257:262] == b"ustar",
    read=_read_tar,
    lay_out=_packing(_tar_layout),
    suffixes=(".nemo",),
    is_archive=True,
)
