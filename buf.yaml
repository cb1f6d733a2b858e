version: v2
modules:
  - path: proto
  - path: examples/checkout/proto
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The services are called Ledger and Registry.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
