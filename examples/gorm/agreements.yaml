workflow: shop
steps:
  book:
    sender: "*"
    receiver: payments
    function: true
