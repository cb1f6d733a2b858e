apiVersion: v1
kind: Service
metadata:
  name: inventory
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  name: inventory
spec:
  hosts: [inventory.travel.svc.cluster.local]
  http:
    - route:
        - destination:
            host: inventory.travel.svc.cluster.local
---
apiVersion: v1
kind: List
items:
  - apiVersion: networking.istio.io/v1
    kind: VirtualService
    metadata:
      name: storefront
    spec:
      hosts: [www.travel.example]
      gateways: [public]
      http:
        - name: trips
          match:
            - uri:
                prefix: /trips/
          route:
            - destination:
                host: trips
          retries:
            attempts: 3
            retryOn: 5xx
        - route:
            - destination:
                host: website
