workflow: checkout
steps:
  pay:
    sender: payments
    receiver: stripe
    http: POST /v1/payment_intents
    external: true
    attempt_timeout: 30s
    budget: 2m
    repeatable: 23h
