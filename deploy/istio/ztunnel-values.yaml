# Culvert in ztunnel's place, under Istio's own ztunnel chart:
#   helm upgrade ztunnel CHART --namespace istio-system --reuse-values --values ztunnel-values.yaml
# The chart takes an image with a "/" in it as it is, and ignores `hub`, `tag` and `variant`.
image: localhost/culvert:dev
