workflow: checkout
steps:
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge, effects: guarded}
  capture: {sender: payments, receiver: provider, http: POST /captures, external: true}
