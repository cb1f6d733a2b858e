workflow: booking
steps:
  request-trip:
    sender: "*"
    receiver: trips
    http: POST /trips/{traveller}
  hold-seat:
    sender: trips
    receiver: inventory
    grpc: /travel.v2.Inventory/HoldSeat
    parent: request-trip
    passive: [mesh]
