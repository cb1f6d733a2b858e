# The routes from which `make generate` writes the gateway that the tests run.
type: google.api.Service
config_version: 3
http:
  rules:
    - {selector: shop.v1.Payments.Charge, post: /v1/charges, body: "*"}
