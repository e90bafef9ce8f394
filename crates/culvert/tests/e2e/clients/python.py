"""Python's HTTP, gRPC and WebSocket clients, and servers for the last two.

`python.py SUITE` serves and prints its address. `python.py SUITE ADDRESS` runs the suite's cases
against that, and prints a line for each.
"""

import hashlib
import http.client
import os
import queue
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import websockets.sync.client
import websockets.sync.server
from websockets.exceptions import ConnectionClosed

TIMEOUT = 20
ADDED = ("x-request-id", "x-forwarded-proto", "x-forwarded-client-cert")
LARGE = bytes(range(251)) * 12_000
SUITES = {"http": [], "grpc": [], "websocket": []}


def case(suite):
    return SUITES[suite].append


def digest(data):
    return len(data), hashlib.sha256(data).hexdigest()[:16]


def sent_by_client(headers):
    return [(name, value) for name, value in headers if name.lower() not in ADDED]


# http.client, against Go's server.


def fetch(connection, method, target, body=None):
    connection.request(method, target, body, {"Host": "app.test"})
    response = connection.getresponse()
    return response.status, response.reason, response.getheaders(), response.read()


def connect(address):
    return http.client.HTTPConnection(address, timeout=TIMEOUT)


def raw(address, request):
    """Sends bytes that http.client will not, and reads to the end."""
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), TIMEOUT) as stream:
        stream.sendall(request)
        return stream.makefile("rb").read()


def bodies(responses):
    return [
        line for line in responses.split(b"\n") if line.startswith((b"HTTP/", b"["))
    ]


@case("http")
def keep_alive(address):
    connection = connect(address)
    return len({fetch(connection, "GET", "/peer")[3] for _ in range(20)})


@case("http")
def uploads(address):
    connection = connect(address)
    return [
        fetch(connection, "PUT", "/echo", body)
        for body in (b"", LARGE, iter([b"a", LARGE]))
    ]


@case("http")
def many_cookies(address):
    return fetch(connect(address), "GET", "/cookies?n=97&size=10")


@case("http")
def unusual_responses(address):
    kinds = ("until-close", "folded", "extensions")
    responses = [fetch(connect(address), "GET", f"/raw?{kind}") for kind in kinds]
    return [
        (status, reason, dict(headers).get("X-Long", "").split(), body)
        for status, reason, headers, body in responses
    ]


@case("http")
def identity_coding_is_whole_or_refused(address):
    status, _, _, body = fetch(connect(address), "GET", "/raw?identity")
    assert status == 502 or (status, body) == (200, b"body"), (status, body)


@case("http")
def latin_1_in_a_query(address):
    return bodies(
        raw(
            address,
            b"GET /echo?q=\xe9 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        )
    )


@case("http")
def folded_request_header(address):
    head = b"GET /echo HTTP/1.1\r\nHost: a\r\nX-Long: one\r\n two\r\nConnection: close\r\n\r\n"
    return bodies(raw(address, head))


@case("http")
def http_1_0_without_a_host(address):
    return bodies(raw(address, b"GET /echo HTTP/1.0\r\n\r\n"))


@case("http")
def pipelining(address):
    post = b"POST /echo?%d HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi"
    last = b"GET /echo HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
    return bodies(raw(address, b"".join(post % number for number in range(20)) + last))


# gRPC. Messages are plain bytes, so nothing has to be generated.


def serve_grpc():
    endings = queue.Queue()

    def echo(request, context):
        context.send_initial_metadata([("x-first", "1")])
        context.set_trailing_metadata([("x-last-bin", b"\0\xff")])
        metadata = sent_by_client(context.invocation_metadata())
        return repr((metadata, digest(request))).encode()

    def fail(request, context):
        context.abort(grpc.StatusCode.NOT_FOUND, request.decode())

    def watch(request, context):
        ended = queue.Queue()
        context.add_callback(lambda: (endings.put(request), ended.put(None)))
        yield str(os.getpid()).encode()
        ended.get()

    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Ending": grpc.unary_unary_rpc_method_handler(lambda _, __: endings.get()),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
        "Chat": grpc.stream_stream_rpc_method_handler(
            lambda requests, _: iter(requests)
        ),
    }
    server = grpc.server(
        ThreadPoolExecutor(16),
        [grpc.method_handlers_generic_handler("test", methods)],
        options=[("grpc.http2.min_ping_interval_without_data_ms", 100)],
    )
    print(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", flush=True)
    server.start()
    server.wait_for_termination()


def channel(target, *options):
    own = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(target, [*own, *options])


def echo(channel, request=b"hi", **options):
    reply, call = channel.unary_unary("/test/Echo").with_call(
        request, TIMEOUT, **options
    )
    return reply, call.initial_metadata(), call.trailing_metadata()


def failure(action):
    try:
        action()
    except grpc.RpcError as error:
        return error
    raise AssertionError("the call succeeded")


@case("grpc")
def metadata(address):
    pairs = [
        ("x-a", "1"),
        ("x-a", "2"),
        ("x-key-bin", b"\0\xff"),
        ("x-token", "t" * 6000),
    ]
    return echo(channel(address), metadata=pairs)


@case("grpc")
def large_messages(address):
    codings = (grpc.Compression.NoCompression, grpc.Compression.Gzip)
    return [echo(channel(address), LARGE, compression=coding) for coding in codings]


@case("grpc")
def concurrent_calls(address):
    method = channel(address).unary_unary("/test/Echo")
    calls = [method.future(b"%d" % number, TIMEOUT) for number in range(400)]
    return digest(b"".join(call.result() for call in calls))


@case("grpc")
def errors(address):
    methods = [
        channel(address).unary_unary(f"/test/{name}") for name in ("Fail", "Absent")
    ]
    errors = [failure(lambda it=it: it("100% é\n".encode(), TIMEOUT)) for it in methods]
    return [(error.code(), error.details()) for error in errors]


@case("grpc")
def conversation(address):
    outbox = queue.Queue()
    replies = channel(address).stream_stream("/test/Chat")(
        iter(outbox.get, None), TIMEOUT
    )
    heard = []
    for message in (b"a", b"", LARGE, b"z"):
        outbox.put(message)
        heard.append(digest(next(replies)))
    outbox.put(None)
    return heard, list(replies), replies.code()


@case("grpc")
def cancellation(address):
    shared = channel(address)
    call = shared.unary_stream("/test/Watch")(b"the server saw it")
    next(call)
    call.cancel()
    return shared.unary_unary("/test/Ending")(b"", TIMEOUT)


@case("grpc")
def list_of_addresses(address):
    return echo(channel(f"ipv4:{address},{address}"))


@case("grpc")
def keepalive_finds_a_hung_server(address):
    times = ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms")
    shared = channel(address, *[(f"grpc.{name}", 1500) for name in times])
    call = shared.unary_stream("/test/Watch")(b"", TIMEOUT)
    server = int(next(call))
    os.kill(server, signal.SIGSTOP)
    try:
        return failure(lambda: next(call)).code()
    finally:
        os.kill(server, signal.SIGCONT)


# WebSocket.


def serve_websocket():
    def converse(peer):
        headers = sent_by_client(peer.request.headers.raw_items())
        peer.send(
            repr((peer.request.path, [it for it in headers if "Key" not in it[0]]))
        )
        for message in peer:
            if message == "close":
                return peer.close(4000, "as asked")
            if message == "vanish":
                return peer.socket.shutdown(socket.SHUT_RDWR)
            peer.send(message)

    def screen(peer, request):
        return peer.respond(404, "no such room") if request.path == "/absent" else None

    options = {"subprotocols": ["chat"], "process_request": screen, "max_size": None}
    with websockets.sync.server.serve(converse, "127.0.0.1", 0, **options) as server:
        print(f"127.0.0.1:{server.socket.getsockname()[1]}", flush=True)
        server.serve_forever()


def join(address, path="/room?a=1", **options):
    host, port = address.split(":")
    stream = socket.create_connection((host, int(port)))
    options |= {"subprotocols": ["chat"], "max_size": None}
    return websockets.sync.client.connect(
        f"ws://app.test{path}", sock=stream, **options
    )


@case("websocket")
def messages(address):
    heard = []
    for compression in (None, "deflate"):
        with join(address, compression=compression) as peer:
            heard += [peer.subprotocol, peer.recv(TIMEOUT), peer.ping().wait(TIMEOUT)]
            for message in (b"GET /admin HTTP/1.1\r\n\r\n", LARGE, [b"in ", b"pieces"]):
                peer.send(message)
                heard.append(digest(peer.recv(TIMEOUT)))
        heard.append(peer.close_code)
    return heard


@case("websocket")
def endings(address):
    seen = []
    for wish in ("close", "vanish"):
        with join(address) as peer:
            peer.recv(TIMEOUT)
            peer.send(wish)
            try:
                peer.recv(TIMEOUT)
            except ConnectionClosed as closed:
                seen.append(str(closed.rcvd))
    return seen


@case("websocket")
def refused_handshake(address):
    try:
        with join(address, "/absent"):
            raise AssertionError("the handshake succeeded")
    except websockets.InvalidStatus as refusal:
        return refusal.response.status_code, refusal.response.body


def main(suite, address=None):
    if address is None:
        return {"grpc": serve_grpc, "websocket": serve_websocket}[suite]()
    for run in SUITES[suite]:
        try:
            outcome = repr(run(address))
        except Exception as error:  # noqa: BLE001
            outcome = f"FAILED: {error!a}"
        print(run.__name__, outcome.replace("\n", " "), sep="\t", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
