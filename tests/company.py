"""A company's proxy, which wants a login and knows names that no DNS does."""

import base64
import select
import socket
import threading
from contextlib import contextmanager, suppress
from itertools import takewhile
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

PASSWORD = "p@ss/w0rd"
_LOGIN = b"Proxy-Authorization: Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()) + b"\r\n"


class _Handler(StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        lines = list(takewhile(bytes.strip, self.rfile))
        method, target, _ = lines[0].decode().split()
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        self.server.asked.append(f"{method} {target}")
        if _LOGIN not in lines:
            return self._answer(407)
        if url.hostname.startswith("banned."):
            return self._answer(403)
        with socket.socket() as upstream:
            if upstream.connect_ex(("127.0.0.1", url.port)):
                return self._answer(503)
            if method == "CONNECT":
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                lines[0] = lines[0].replace(f"http://{url.netloc}".encode(), b"")
                lines[lines.index(_LOGIN)] = b"Connection: close\r\n"
                upstream.sendall(b"".join(lines) + b"\r\n")
            # Unless it is told, a client may send its next request before it sees the close.
            header = b"" if method == "CONNECT" else b"Connection: close\r\n"
            return _splice(self.connection, upstream, header)

    def _answer(self, status):
        self.wfile.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)


def _splice(one, other, header):
    """`header` is added to the first answer."""
    with suppress(OSError):
        while data := (source := select.select([one, other], [], [])[0][0]).recv(65536):
            if source is other and header:
                data, header = data.replace(b"\r\n", b"\r\n" + header, 1), b""
            (other if source is one else one).sendall(data)


@contextmanager
def company_proxy():
    """Every name leads to loopback, but for `banned.*`. `asked` lists the requests."""
    with ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.daemon_threads, server.asked = True, []
        server.address = f"127.0.0.1:{server.server_address[1]}"
        server.url = f"http://ann:p%40ss%2Fw0rd@{server.address}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
