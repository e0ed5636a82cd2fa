"""fsspec back ends that behave as some real ones do, on top of local paths, and a real FTP server."""

import contextlib
import os
import shutil
import tempfile
import threading

import fsspec
from fsspec.spec import AbstractBufferedFile


class _File(AbstractBufferedFile):
    """Like adlfs's, it takes no notice of `autocommit`."""

    def _fetch_range(self, start, end):
        with open(self.path, "rb") as file:
            data = os.pread(file.fileno(), end - start, start)
        self.fs.fetched.append(len(data))
        return data

    def _initiate_upload(self):
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self.target = tempfile.TemporaryFile() if self.fs.holds_back else open(self.path, "wb")  # noqa: SIM115

    def _upload_chunk(self, final=False):
        self.target.write(self.buffer.getvalue())
        self.target.flush()
        if final:
            with self.target:
                if self.fs.holds_back:
                    self.target.seek(0)
                    self.fs.publish(self.target, self.path)


class OnClose(fsspec.AbstractFileSystem):
    """Publishes a file when it is closed, and can neither rename nor copy."""

    protocol, root_marker, holds_back = "onclose", "/", True
    fetched = []  # noqa: RUF012

    def ls(self, path, detail=True, **_):
        infos = fsspec.filesystem("file").ls(self._strip_protocol(path), detail=True)
        return infos if detail else [info["name"] for info in infos]

    def info(self, path, **_):
        return fsspec.filesystem("file").info(self._strip_protocol(path))

    def _open(self, path, mode="rb", **settings):
        return _File(self, path, mode, **settings)

    def _rm(self, path):
        os.remove(path)

    def rmdir(self, path):
        os.rmdir(path)

    def publish(self, source, path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.arriving", "wb") as target:
            shutil.copyfileobj(source, target)
        os.replace(target.name, path)


class Copying(OnClose):
    """Like Azure, it also copies on its own side."""

    protocol = "copying"

    def cp_file(self, source, target, **_):
        with open(source, "rb") as file:
            self.publish(file, target)


class InPlace(OnClose):
    """Shows a file while it is being written."""

    protocol, holds_back = "inplace", False


for kind in (OnClose, Copying, InPlace):
    fsspec.register_implementation(kind.protocol, kind, clobber=True)


@contextlib.contextmanager
def ftp_server(root):
    """Yields its URL."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    authorizer, done = DummyAuthorizer(), threading.Event()
    authorizer.add_user("user", "secret", str(root), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": authorizer}), IOLoop())

    def serve():
        while not done.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield f"ftp://user:secret@127.0.0.1:{server.address[1]}"
    finally:
        done.set()
        thread.join()
