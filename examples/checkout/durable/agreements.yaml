workflow: checkout
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    # A second run reaches the same authorization, and pgtx lets only one commit.
    # It needs that authorization's reply, which is kept for 24h.
    repeatable: 24h
    lease: 3s
    attempt_timeout: 5s
    max_attempts: 2
    budget: 11s
    cooldown: 1s

  authorize:
    sender: payments
    receiver: cards
    grpc: /shop.v1.Cards/Authorize
    parent: charge
    external: true
    attempt_timeout: 1s
    budget: 4s

  receipt:
    sender: payments
    receiver: mailer
    grpc: /shop.v1.Receipts/SendReceipt
