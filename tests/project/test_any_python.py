"""What a new Python breaks first. `make test-pythons` runs this on other versions too."""

import asyncio
import http.server
import json
import ssl
import subprocess
import sys
import threading

import pytest

from mps_agent.k8s.api import Api, ApiError
from tests.testbed import parts

IMPORT_ALL = """
import importlib, pkgutil, mps_agent
for module in pkgutil.walk_packages(mps_agent.__path__, "mps_agent."):
    importlib.import_module(module.name)
from mps_agent.cli.app import dispatch
dispatch(["--help"])
"""


def test_every_module_and_command_loads_without_a_warning():
    argv = [sys.executable, "-W", "default", "-c", IMPORT_ALL]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr == ""
    assert "verify" in result.stdout


def test_an_older_clusters_ca_is_accepted_and_a_strangers_is_not(tmp_path):
    """From Python 3.13, urllib3 rejects a certificate that lacks an authority key identifier."""
    parts.need_programs("openssl")
    new = "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    new += " -keyout {0}.key -subj /CN={0}"
    script = f"""
        {new.format("ca")} -x509 -out ca.crt && {new.format("other")} -x509 -out other.crt
        printf 'subjectAltName=IP:127.0.0.1\\nauthorityKeyIdentifier=none' >extensions
        {new.format("api")} |
            openssl x509 -req -CA ca.crt -CAkey ca.key -extfile extensions -out api.crt
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\n{}")

    def ask(authority):
        cluster = {"server": f"https://127.0.0.1:{server.server_port}"}
        cluster["certificate-authority"] = str(tmp_path / authority)
        config = {"clusters": [{"name": "t", "cluster": cluster}], "current-context": "t"}
        config["contexts"] = [{"name": "t", "context": {"cluster": "t"}}]
        (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
        return asyncio.run(Api(str(path)).call("GET", "/version", bytes))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "api.crt", tmp_path / "api.key")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert ask("ca.crt") == b"{}"
            with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
                ask("other.crt")
        finally:
            server.shutdown()
