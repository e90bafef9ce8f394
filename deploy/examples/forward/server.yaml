# Exposes the application on 127.0.0.1:8080 as port 80, to callers that the policies allow.
version: 1
certDir: certs/server
policies: policies
workload:
  labels:
    app: server
inbound:
  listen: 127.0.0.1:15008
  ports:
    - port: 80
      to: 127.0.0.1:8080
admin: 127.0.0.1:15000
metrics: 127.0.0.1:15020
readiness: 127.0.0.1:15021
