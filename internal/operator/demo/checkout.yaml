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
