# After "Istio: The Highest-Performance Solution for Network Security".
version: 1
name: throughput
title: Encrypted throughput
introduction: >-
  One TCP stream between two pods, on one node and on two. On this machine's one node, a single
  Culvert or ztunnel serves both pods, and Culvert keeps their payload in its own process, where
  nothing is encrypted. wireguard-go is WireGuard in user space,
  and says nothing about the kernel's. The kernel's tunnels have no process, so compare them by the
  CPU that the whole machine used on top of that with no proxy.
place: namespaces
rounds: 6
duration: 1s
full: {rounds: 6, duration: 10s}

variants:
  - {id: none, label: No proxy, plane: none}
  - {id: culvert, label: Culvert, plane: culvert}
  - {id: ztunnel, label: ztunnel, plane: ztunnel}
  - {id: envoy, label: Envoy, plane: envoy-tcp}
  - {id: wireguard, label: Kernel WireGuard, plane: wireguard}
  - {id: ipsec, label: Kernel IPsec, plane: ipsec}
  - {id: wireguard-go, label: wireguard-go, plane: wireguard-go}

loads:
  - {id: stream, kind: bulk, nodes: same, nodeProxy: true}
  - {id: far-stream, kind: bulk, nodes: different}

measures:
  - id: same-node
    title: On one node
    loads: [stream]
    figures: &figures [bitsPerSecond, proxyCpuPerGigabyte, machineCpuPerGigabyte]
    baseline: &baseline {variant: none, figures: [machineCpuPerGigabyte]}
    compare: &compare
      - {figure: bitsPerSecond, variants: [culvert], against: ztunnel, headline: true}
      - {figure: bitsPerSecond, variants: [culvert], against: envoy, headline: true}
      - {figure: bitsPerSecond, variants: [culvert], against: wireguard-go, headline: true}
      - {figure: bitsPerSecond, variants: [envoy, wireguard, ipsec, wireguard-go], against: ztunnel}
  - id: across-nodes
    title: Across nodes
    loads: [far-stream]
    figures: *figures
    baseline: *baseline
    compare: *compare
