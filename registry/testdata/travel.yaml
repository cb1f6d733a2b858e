# Between them, these steps give every field a value other than its default.
x-patient: &patient
  attempt_timeout: 5s
  budget: 45s

workflow: booking
steps:
  request-trip:
    sender: "*"
    receiver: trips
    http: POST /trips/{traveller}
    mode: observe
    effects: guarded

  hold-seat:
    <<: *patient
    sender: trips
    receiver: inventory
    grpc: /travel.v2.Inventory/HoldSeat
    parent: request-trip
    id_field: hold.key
    ignore_fields: [sent_at, trace.span]
    passive: [edge, sidecar]
    note: Page the seating team if a hold stays uncertain.
    generate_id: true
    refuse_duplicates: true
    retry_on: [UNAVAILABLE, DEADLINE_EXCEEDED]
    not_applied_on: [RESOURCE_EXHAUSTED]
    max_attempts: 4
    backoff: {initial: 250ms, max: 1.5s}
    max_rounds: 6
    retry_ratio: 20%
    cooldown: 1m30s
    lease: 20s
    run_timeout: 2m
    store_result: false
    keep_result: 3d
    keep_log: forever
    fingerprint_scheme: v1

  issue-ticket:
    <<: *patient
    budget: 30s
    sender: inventory
    receiver: airline
    http: PUT api.airline.example/tickets
    external: true
    repeatable: 12h
    retry_on: [429, 503]
    not_applied_on: []
    uncertain_on: [400, 303]
    uncertain_as: 502
    id_header: Airline-Request-Id
    send_key: as_is
    match_headers: [Airline-Account]
    keep_log: 400d
---
workflow: loyalty
steps:
  award-miles:
    sender: trips
    receiver: miles
    grpc: /travel.v2.Miles/Award
    parent: booking/request-trip
    owner: receiver

  send-statement:
    sender: "*"
    receiver: mailer
    function: true
    repeatable: forever
