# The gateway of case 3. It takes plain TCP on port 27017, from the callers that an ALLOW rule admits.
version: 1
certDir: certs/egress
egress:
  nameservers: [192.0.2.254]
gateway:
  name: egress-tcp
  plaintext:
    - port: 27017
metrics: 127.0.0.1:15020
