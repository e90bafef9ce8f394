# After "Istio: The Highest-Performance Solution for Network Security".
version: 1
name: throughput
title: Encrypted throughput
introduction: >-
  One TCP stream between two pods of one machine. wireguard-go is WireGuard in user space, and says
  nothing about the kernel's.
place: namespaces
rounds: 6
duration: 1s
full: {rounds: 6, duration: 10s}

variants:
  - {id: none, label: No proxy, plane: none}
  - {id: culvert, label: Culvert, plane: culvert}
  - {id: ztunnel, label: ztunnel, plane: ztunnel}
  - {id: envoy, label: Envoy, plane: envoy-tcp}
  - {id: wireguard-go, label: wireguard-go, plane: wireguard-go}

loads:
  - {id: stream, kind: bulk}

measures:
  - id: same-node
    title: On one node
    loads: [stream]
    figures: [bitsPerSecond, proxyCpuPerGigabyte, machineCpuPerGigabyte]
    baseline: {variant: none, figures: [machineCpuPerGigabyte]}
    compare:
      - {figure: bitsPerSecond, variants: [culvert], against: ztunnel, headline: true}
      - {figure: bitsPerSecond, variants: [culvert], against: envoy, headline: true}
      - {figure: bitsPerSecond, variants: [culvert], against: wireguard-go, headline: true}
      - {figure: bitsPerSecond, variants: [envoy, wireguard-go], against: ztunnel}
