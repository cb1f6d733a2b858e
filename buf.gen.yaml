version: v2
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=github.com/retryledger/retryledger
  - local: protoc-gen-go-grpc
    out: .
    opt: module=github.com/retryledger/retryledger
  - local: protoc-gen-grpc-gateway
    out: internal/testkit/gateway
    types: [shop.v1.Payments]
    opt: paths=source_relative,standalone=true,grpc_api_configuration=internal/testkit/gateway/routes.yaml
  - local: protoc-gen-connect-go
    out: .
    opt: module=github.com/retryledger/retryledger
    types: [shop.v1.Payments]
