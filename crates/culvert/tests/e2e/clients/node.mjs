// Node's HTTP/1 and HTTP/2 clients and servers, and its `fetch`.
//
// `node.mjs SUITE` serves and prints its address. `node.mjs SUITE ADDRESS` runs the suite's cases
// against that, and prints a line for each.

import { createHash } from "node:crypto";
import { once } from "node:events";
import http from "node:http";
import http2 from "node:http2";
import { buffer, text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";

const [suite, address] = process.argv.slice(2);
const LARGE = Buffer.alloc(3_000_000, "0123456789abcdefg");
const VARYING = /^(date|x-request-id|x-forwarded-(proto|client-cert))$/i;

const digest = (bytes) => [bytes.length, createHash("sha256").update(bytes).digest("hex")];

/** Names and values in their order and case, but for pseudo-headers, whose order is free. */
function fields(raw) {
  const pairs = raw.flatMap((name, index) => (index % 2 ? [] : [[name, raw[index + 1]]]));
  const kept = pairs.filter(([name]) => !VARYING.test(name));
  const isPseudo = ([name]) => name.startsWith(":");
  return [...kept.filter(isPseudo).sort(), ...kept.filter((it) => !isPseudo(it))];
}

async function answer(request, response) {
  const body = digest(await buffer(request));
  if (request.url === "/redirect") {
    return response.writeHead(307, { Location: "/" }).end();
  }
  if (request.url === "/hints") {
    response.writeEarlyHints({ link: "</a.css>; rel=preload; as=style" });
  }
  response.setHeader("X-MiXed-Case", ["1", "2"]);
  const headers = fields(request.rawHeaders).filter(([name]) => name !== "host");
  response.write(JSON.stringify([request.url, headers, body, request.rawTrailers]));
  response.addTrailers({ "X-Sum": "1" });
  response.end();
}

function serveHttp2() {
  const settings = { enableConnectProtocol: true, maxConcurrentStreams: 4 };
  const server = http2.createServer({ settings });
  server.on("connect", ({ stream, rawHeaders }) => {
    stream.respond({ ":status": 200, "x-seen": JSON.stringify(fields(rawHeaders)) });
    stream.on("error", () => {}).pipe(stream);
  });
  return server.on("request", (request, response) => {
    if (request.url === "/reset") {
      return request.stream.on("error", () => {}).close(http2.constants.NGHTTP2_ENHANCE_YOUR_CALM);
    }
    if (request.url === "/goaway") {
      request.stream.session.close();
    }
    answer(request, response);
  });
}

async function exchange(options, write = (request) => request.end()) {
  const headers = { Host: "app.test", ...options.headers };
  const request = http.request(`http://${address}`, { ...options, headers });
  const interim = [];
  request.on("information", (it) => interim.push([it.statusCode, it.rawHeaders]));
  write(request);
  const [response] = await once(request, "response");
  const body = await text(response);
  const { statusCode, rawHeaders, rawTrailers } = response;
  return [interim, statusCode, fields(rawHeaders), body, rawTrailers, request.reusedSocket];
}

const http1Cases = {
  async "keep-alive, and the case and order of headers"() {
    const agent = new http.Agent({ keepAlive: true, maxSockets: 1 });
    const headers = { "X-b": "1", "x-A": ["2", "3"], "X-Empty": "", "X-Latin": "é" };
    const first = await exchange({ agent, headers });
    await setTimeout(0);
    return [first, await exchange({ agent, headers })];
  },
  "chunks and trailers": () =>
    exchange({ agent: false, method: "POST", headers: { Trailer: "X-Sum" } }, (request) => {
      request.write("a");
      request.addTrailers({ "X-Sum": "1" });
      request.end(LARGE);
    }),
  "100-continue": () =>
    exchange({ agent: false, method: "PUT", headers: { Expect: "100-continue" } }, (request) =>
      request.on("continue", () => request.end(LARGE)),
    ),
  "early hints": () => exchange({ agent: false, path: "/hints" }),
  async "fetch follows a redirect"() {
    const response = await fetch(`http://${address}/redirect`, { method: "POST", body: "a=1" });
    return [response.status, await response.text()];
  },
};

async function session() {
  const client = http2.connect(`http://${address}`).on("error", () => {});
  await once(client, "remoteSettings");
  return client;
}

async function call(client, headers, write = (stream) => stream.end(), options = {}) {
  const stream = client.request({ ":authority": "app.test", ...headers }, options);
  const blocks = [];
  for (const event of ["headers", "response", "trailers"]) {
    stream.on(event, (_headers, _flags, raw) => blocks.push([event, fields(raw)]));
  }
  write(stream);
  return [await text(stream), blocks];
}

const http2Cases = {
  "repeated headers": async () => call(await session(), { "x-a": ["1", "2"], "x-empty": "" }),
  "early hints": async () => call(await session(), { ":path": "/hints" }),
  async "upload with trailers"() {
    const write = (stream) =>
      stream.on("wantTrailers", () => stream.sendTrailers({ "x-sum": "1" })).end(LARGE);
    return call(await session(), { ":method": "POST" }, write, { waitForTrailers: true });
  },
  async "more calls than the server's stream limit"() {
    const client = await session();
    const one = (_, n) => call(client, { ":method": "PUT" }, (it) => it.end(`${n}`));
    await one(null, 0);
    return Promise.all(Array.from({ length: 40 }, one));
  },
  async "the server's reset code"() {
    const stream = (await session()).request({ ":path": "/reset" });
    await new Promise((resolve) => stream.on("error", resolve).on("response", resolve));
    return stream.rstCode;
  },
  "a call that meets GOAWAY": async () => call(await session(), { ":path": "/goaway" }),
  async ping() {
    const client = await session();
    return new Promise((resolve) =>
      client.ping(Buffer.from("12345678"), (e, _, it) => resolve([e, it])),
    );
  },
  async "WebSocket (RFC 8441)"() {
    const client = await session();
    await call(client, { ":path": "/" });
    if (!client.remoteSettings.enableConnectProtocol) {
      throw new Error("it is not offered");
    }
    const headers = { ":method": "CONNECT", ":protocol": "websocket", ":scheme": "http" };
    return call(client, { ...headers, ":path": "/room" }, (stream) => stream.end("frames"));
  },
};

if (address === undefined) {
  const server = suite === "http1" ? http.createServer(answer) : serveHttp2();
  server.listen(0, "127.0.0.1", () => console.log(`127.0.0.1:${server.address().port}`));
} else {
  for (const [name, run] of Object.entries(suite === "http1" ? http1Cases : http2Cases)) {
    const outcome = run().then(JSON.stringify, (error) => `FAILED: ${error}`);
    console.log(`${name}\t${await Promise.race([outcome, setTimeout(20_000, "FAILED: late")])}`);
  }
  process.exit();
}
