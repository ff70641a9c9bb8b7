"""TLS servers as real providers run them, with certificates from a company's own authority."""

import json
import ssl
from http.server import BaseHTTPRequestHandler

import trustme
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from faults.sockets import upstream

COMPANY = trustme.CA()
CERTIFICATE = COMPANY.issue_cert("localhost", "api.corp.test", "127.0.0.1")


class _Handler(BaseHTTPRequestHandler):
    """Tells the client what it saw of the request."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = {name.lower(): value for name, value in self.headers.items()}
        seen["signed"] = self._is_signed()
        seen["client"] = bool(getattr(self.request, "getpeercert", dict)())
        self.send_response(200)
        self.send_header("Set-Cookie", "session=1; Secure")
        self.send_header("Content-Length", str(len(body := json.dumps(seen).encode())))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def _is_signed(self):
        """As AWS checks it: from the request that arrived."""
        sent = self.headers.get("Authorization", "")
        if not sent.startswith("AWS4"):
            return False
        names = sent.partition("SignedHeaders=")[2].partition(",")[0].split(";")
        headers = {name: self.headers[name] for name in names}
        request = AWSRequest(self.command, f"https://unused{self.path}", headers)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = SigV4Auth(Credentials("id", "secret"), "lambda", "us-east-1")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return sent.endswith(signer.signature(text, request))

    def log_message(self, *_):
        pass


def plain(connection):
    _Handler(connection, ("", 0), None)


def secure(serve=plain, *, certificate=CERTIFICATE, mutual=False, protocols=(), newest=None):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(context)
    context.set_alpn_protocols(protocols)
    context.maximum_version = newest or context.maximum_version
    if mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        COMPANY.configure_trust(context)

    def serve_securely(connection):
        with context.wrap_socket(connection, server_side=True) as secured:
            serve(secured)

    return serve_securely


def https(**options):
    return upstream(secure(**options))


def overheard(heard):
    """Opens HTTP/2, and keeps what the client sends until its call's headers have come."""

    def serve(connection):
        connection.sendall(b"\0\0\0\4\0\0\0\0\0")
        data = b""
        while b"grpc-timeout" not in data and (more := connection.recv(65536)):
            data += more
        heard.append(data)

    return serve
