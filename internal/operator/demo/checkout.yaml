workflow: checkout
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    id_field: request_id
    owner: sender
    # Short, so that the demo need not wait long for a crash to be noticed.
    lease: 2s
  send-receipt:
    sender: orders
    receiver: receipts
    grpc: /shop.v1.Receipts/SendReceipt
    owner: receiver
  pay:
    sender: orders
    receiver: billing
    http: POST /payments
    effects: guarded
    # The times of these two steps are short, so that the outage can be.
    attempt_timeout: 4s
    cooldown: 500ms
  capture:
    sender: billing
    receiver: provider
    http: POST /captures
    external: true
    attempt_timeout: 1s
    budget: 3s
    lease: 1s
    run_timeout: 1s
    cooldown: 250ms
  top-up:
    sender: "*"
    receiver: wallet
    http: POST /top-ups
    refuse_duplicates: true
