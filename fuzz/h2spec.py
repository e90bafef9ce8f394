#!/usr/bin/env python3
"""Runs h2spec against a real proxy: h2spec.py [--inspected LOADGEN] CULVERT H2SPEC [ARGS].

h2spec has no client certificate, and sends only GET and POST. So for the HBONE port it talks to an
adapter, which adds mutual TLS and turns those requests into CONNECT. Every other byte passes as it
was sent. With --inspected, it talks to a port under a path rule, in front of loadgen's server.
"""

import asyncio
import contextlib
import json
import re
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

HOST = "127.0.0.1"
HEADERS, PADDED, PRIORITY = 1, 0x08, 0x20
# `:method` GET or POST, `:scheme` http and `:path` /, from HPACK's static table. Neither they nor
# the literal that replaces them touch the dynamic table.
REQUESTS = (b"\x82\x86\x84", b"\x83\x86\x84")
CONNECT = b"\x02\x07CONNECT"

# The port for h2spec is also the authority of its requests.
CONFIG = """
version: 1
certDir: certs
accessLog: false
inbound: {{listen: "127.0.0.1:0", ports: [{{port: {adapter}, to: "127.0.0.1:{application}"}}]}}
"""
INSPECTED_CONFIG = """
version: 1
certDir: certs
accessLog: false
policies: policy.yaml
inbound:
  listen: 127.0.0.1:0
  ports: [{{port: 80, to: "{application}", plaintext: "127.0.0.1:0"}}]
"""
POLICY = """
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: admin}
spec: {action: DENY, rules: [to: [operation: {paths: [/admin]}]]}
"""
# h2spec's oversized frames assume the smallest limit.
ENVIRONMENT = {
    "HTTP2_FRAME_SIZE": "16384",
    "LOG_FORMAT": "json",
    "RUST_LOG": "off,startup=info",
}


def as_connect(head, payload):
    """A HEADERS frame, with a usual request at the start of its block made a CONNECT."""
    flags = head[4]
    start = bool(flags & PADDED) + 5 * bool(flags & PRIORITY)
    # A block may begin by resizing the table.
    while payload[start : start + 1] and payload[start] & 0xE0 == 0x20:
        is_long = payload[start] == 0x3F
        start += 1
        while is_long and start < len(payload):
            is_long = payload[start] & 0x80
            start += 1
    if not payload.startswith(REQUESTS, start):
        return head + payload
    payload = payload[:start] + CONNECT + payload[start + 3 :]
    return len(payload).to_bytes(3) + head[3:] + payload


async def send_frames(reader, writer):
    with contextlib.suppress(asyncio.IncompleteReadError, OSError):
        writer.write(await reader.read(24))
        while True:
            head = await reader.readexactly(9)
            if head[3] != HEADERS:
                writer.write(head)
                size = int.from_bytes(head[:3])
                while size and (part := await reader.read(size)):
                    writer.write(part)
                    size -= len(part)
            else:
                payload = await reader.readexactly(int.from_bytes(head[:3]))
                writer.write(as_connect(head, payload))
    writer.close()


async def copy(reader, writer):
    with contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


async def application(reader, writer):
    """Answers once the request has ended, as a web server does."""
    with contextlib.suppress(OSError):
        await reader.read()
        writer.write(b"some bytes to test flow control with")
    writer.close()


def make_certificates(culvert, folder):
    identity = "spiffe://cluster.local/ns/test/sa/h2spec"
    for command in ["init"], ["issue", "--identity", identity, "--out", "certs"]:
        command = [culvert, "ca", *command, "--ca-dir", "ca"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(folder / "certs/root-cert.pem")
    context.load_cert_chain(folder / "certs/cert-chain.pem", folder / "certs/key.pem")
    context.set_alpn_protocols(["h2"])
    return context


async def listening_port(log, listener):
    async for line in log:
        event = json.loads(line)
        if event.get("listener") == listener:
            return int(event["address"].rpartition(":")[2])
    sys.exit("error: the proxy did not start")


@contextlib.asynccontextmanager
async def running(*command, **options):
    process = await asyncio.create_subprocess_exec(*command, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def start_proxy(folder, culvert, config):
    path = folder / "culvert.yaml"
    path.write_text(config)
    return running(
        culvert, "proxy", "--config", path, env=ENVIRONMENT, stdout=subprocess.PIPE
    )


async def run_suite(h2spec, port, *arguments):
    async with running(h2spec, "--host", HOST, "--port", str(port), *arguments) as it:
        return await it.wait()


async def run_inspected(folder, loadgen, culvert, h2spec, *arguments):
    make_certificates(culvert, folder)
    (folder / "policy.yaml").write_text(POLICY)
    ports = [f"-{it}-port=disabled" for it in ("grpc", "tcp", "udp", "redirect")]
    command = [loadgen, "server", f"-http-port={HOST}:0", *ports]
    async with running(*command, stderr=subprocess.PIPE) as server:
        async for line in server.stderr:
            if address := re.search(r"listening on tcp ([\d.:]+)", line.decode()):
                break
        else:
            sys.exit("error: loadgen did not start")
        config = INSPECTED_CONFIG.format(application=address[1])
        async with start_proxy(folder, culvert, config) as proxy:
            port = await listening_port(proxy.stdout, "plaintext")
            return await run_suite(h2spec, port, "--path", "/?size=100", *arguments)


async def run_hbone(folder, culvert, h2spec, *arguments):
    context = make_certificates(culvert, folder)

    async def adapt(reader, writer):
        from_proxy, to_proxy = await asyncio.open_connection(HOST, hbone, ssl=context)
        await asyncio.gather(send_frames(reader, to_proxy), copy(from_proxy, writer))

    servers = [await asyncio.start_server(it, HOST, 0) for it in (adapt, application)]
    adapter, behind = (server.sockets[0].getsockname()[1] for server in servers)
    config = CONFIG.format(adapter=adapter, application=behind)
    async with start_proxy(folder, culvert, config) as proxy:
        hbone = await listening_port(proxy.stdout, "inbound")
        return await run_suite(h2spec, adapter, *arguments)


if __name__ == "__main__":
    is_inspected = sys.argv[1:2] == ["--inspected"]
    run, count = (run_inspected, 2) if is_inspected else (run_hbone, 1)
    words = sys.argv[1 + is_inspected :]
    if len(words) <= count:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        programs = [Path(word).resolve() for word in words[:count]]
        sys.exit(asyncio.run(run(Path(name), *programs, *words[count:])))
