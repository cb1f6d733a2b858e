workflow: shop
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    id_field: request_id
    passive: [gateway]
    owner: sender
    mode: enforce
    generate_id: false
    retry_on: [UNAVAILABLE, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, ABORTED]
    not_applied_on: []
    max_attempts: 3
    attempt_timeout: 30d
    backoff:
      initial: 100ms
      max: 1s
    budget: 60d
    max_rounds: 10
    cooldown: 30s
    lease: 30d
    run_timeout: 30d
    store_result: true
    keep_result: 100d
    keep_log: 200d
    fingerprint_scheme: v1

# Revision 1, by oncall at 2001-01-01 00:00:00 UTC
