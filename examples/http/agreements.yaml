workflow: shop
steps:
  charge:
    sender: "*"
    receiver: payments
    http: POST /charges
