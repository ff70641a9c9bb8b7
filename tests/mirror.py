"""A server that answers with a description of the request, or misbehaves as the path asks."""

import hashlib
import json
import socket
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
            self.close_connection = True
        elif self.path == "/upgrade":
            self.wfile.write(b"HTTP/1.1 101 Switching\r\nUpgrade: echo\r\n\r\n")
            self.wfile.write(self.rfile.read().upper())
        elif self.path == "/stream":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nfirst")
            self.rfile.read()
            self.server.hung_up.set()
        else:
            self._describe()

    def do_POST(self):
        self._describe()

    def _describe(self):
        if "Transfer-Encoding" in self.headers:
            body = b"".join(iter(self.rfile.readline, b"0\r\n")) + self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = {
            "port": self.server.server_port,
            "client": self.client_address[1],
            "path": self.path,
            "headers": dict(self.headers),
            "body": hashlib.sha256(body).hexdigest(),
        }
        text = json.dumps(seen).encode()
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self.wfile.write(head % len(text) + text)

    def log_message(self, *_):
        pass


@contextmanager
def mirror(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Server) as server:
        server.hung_up = threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
