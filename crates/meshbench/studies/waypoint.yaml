version: 1
name: waypoint
title: What a waypoint costs
introduction: >-
  A client calls a Service through its waypoint. That ends HBONE, checks the caller's identity, finds the
  request among ten routes, and balances it over three endpoints, again in HBONE. The proxies beside the
  client and the server are Culvert in both variants, and their CPU and memory are not counted.
place: namespaces
rounds: 10
duration: 1s
full: {rounds: 10, duration: 1m}
variants:
  - {id: culvert, label: Culvert, plane: culvert, waypoint: true}
  - {id: envoy, label: Envoy, plane: envoy-http, waypoint: true}
loads:
  - {id: flat-out, connections: 64}
  - {id: steady, rate: 1000, connections: 16}
measures:
  - id: requests
    title: Flat out
    loads: [flat-out]
    figures: [requestsPerSecond, proxyCpuPerRequest, residentMemory]
    compare:
      - {figure: proxyCpuPerRequest, variants: [culvert], against: envoy, must: 0.35, headline: true}
      - {figure: requestsPerSecond, variants: [culvert], against: envoy}
      - {figure: residentMemory, variants: [culvert], against: envoy}
  - id: latency
    title: At 1,000 requests a second
    loads: [steady]
    figures: [p50, p99, proxyCpuPerRequest]
    compare:
      - {figure: p50, variants: [culvert], against: envoy}
      - {figure: p99, variants: [culvert], against: envoy}
      - {figure: proxyCpuPerRequest, variants: [culvert], against: envoy}
