# PROXY_MODE=dedicated PROXY_WORKLOAD_INFO=shop/waypoint/waypoint LOCAL_XDS_PATH=mesh.yaml \
#   culvert proxy waypoint --config waypoint.yaml
version: 1
certDir: certs
policies: resources.yaml
gateway: {name: waypoint}
