# The Service shop/cart, its waypoint, and two versions behind it.
workloads:
  - {name: waypoint, namespace: shop, serviceAccount: waypoint, workloadIps: [192.0.2.1], protocol: HBONE}
  - name: cart-v1
    namespace: shop
    workloadIps: [192.0.2.11]
    services: {shop/cart.shop.svc.cluster.local: {80: 8080}, shop/cart-v1.shop.svc.cluster.local: {80: 8080}}
  - name: cart-v2
    namespace: shop
    workloadIps: [192.0.2.12]
    services: {shop/cart.shop.svc.cluster.local: {80: 8080}, shop/cart-v2.shop.svc.cluster.local: {80: 8080}}
services:
  - name: cart
    namespace: shop
    hostname: cart.shop.svc.cluster.local
    vips: [/198.51.100.1]
    ports: {80: 8080}
    waypoint: {destination: /192.0.2.1, hboneMtlsPort: 15008}
  - {name: cart-v1, namespace: shop, hostname: cart-v1.shop.svc.cluster.local, vips: [/198.51.100.2], ports: {80: 8080}}
  - {name: cart-v2, namespace: shop, hostname: cart-v2.shop.svc.cluster.local, vips: [/198.51.100.3], ports: {80: 8080}}
