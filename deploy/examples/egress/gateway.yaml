# The gateway of cases 4 and 5. It takes only HBONE, on port 15008.
version: 1
certDir: certs/egress
egress:
  nameservers: [192.0.2.254]
gateway:
  name: egress
metrics: 127.0.0.1:15020
