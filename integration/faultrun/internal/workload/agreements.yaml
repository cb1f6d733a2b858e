# The times are short, so that a fault of a second or two outlasts them.
x-step: &step
  sender: orders
  receiver: payments
  id_field: request_id
  not_applied_on: [RESOURCE_EXHAUSTED]
  attempt_timeout: 1s
  backoff: {initial: 20ms, max: 200ms}
  budget: 4s
  cooldown: 100ms
  lease: 1s
  run_timeout: 4s

workflow: faults
steps:
  plain: {<<: *step, grpc: /faults.Work/plain}
  verified: {<<: *step, grpc: /faults.Work/verified}
  repeatable: {<<: *step, grpc: /faults.Work/repeatable, repeatable: 1h}
  owned: {<<: *step, grpc: /faults.Work/owned, owner: receiver}
  external: {<<: *step, grpc: /faults.Work/external, external: true}
  open: {<<: *step, grpc: /faults.Work/open, sender: "*"}
