workflow: hooks
steps:
  # The event's ID is in a header.
  build:
    sender: "*"
    receiver: hooks
    http: POST /builds
    id_header: Webhook-Id

  # It is in the body, which also counts the deliveries.
  payment:
    sender: "*"
    receiver: hooks
    http: POST /payments
    id_field: event.id
    ignore_fields: [attempt]

  # A key is optional.
  ping:
    sender: "*"
    receiver: hooks
    http: POST /pings
    generate_id: true
