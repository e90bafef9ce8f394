apiVersion: v2
name: culvert
description: The node proxy of an Istio ambient mesh, with HTTP and JWT rules enforced at the node
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [istio, ambient, hbone, mtls]
