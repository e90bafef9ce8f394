# Mutual TLS between two HAProxy processes, against the same between two Culverts.
version: 1
name: haproxy
place: loopback
variants:
  - {id: culvert, label: Culvert, plane: culvert}
  - id: haproxy
    label: HAProxy
    plane: command
    # HAProxy wants the certificate and its key in one file.
    command: &command sh -c 'cat "$CERTS/cert-chain.pem" "$CERTS/key.pem" > "$SIDE.pem" && exec haproxy -db -f "$0"' {config}
    env: {CERTS: "{certs}", SIDE: server}
    config: |
      global
        nbthread 2
        maxconn 1000
      listen server
        timeout connect 5s
        timeout client 1m
        timeout server 1m
        bind {listen} ssl crt server.pem ca-file "{certs}/root-cert.pem" verify required
        server application {backend}
    client:
      command: *command
      env: {CERTS: "{certs}", SIDE: client}
      config: |
        global
          nbthread 2
          maxconn 1000
        listen client
          timeout connect 5s
          timeout client 1m
          timeout server 1m
          bind {listen}
          server peer {backend} ssl crt client.pem ca-file "{certs}/root-cert.pem" verify required
loads:
  - {id: flat-out, connections: 64}
measures:
  - id: requests
    loads: [flat-out]
    figures: [requestsPerSecond, proxyCpuPerRequest, residentMemory]
    compare:
      - {figure: requestsPerSecond, against: haproxy}
      - {figure: proxyCpuPerRequest, against: haproxy}
