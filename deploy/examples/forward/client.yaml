# Carries connections made to 127.0.0.1:9000 to port 80 of the server.
version: 1
certDir: certs/client
forwards:
  - listen: 127.0.0.1:9000
    to: 127.0.0.1:80
    identity: spiffe://cluster.local/ns/default/sa/server
