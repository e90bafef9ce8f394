apiVersion: v2
name: culvert
description: The node proxy of an Istio ambient mesh, with HTTP and JWT rules enforced at the node
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [istio, ambient, hbone, mtls]
