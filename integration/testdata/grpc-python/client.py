"""Charges each customer, and retries as people do: client.py ADDRESS CUSTOMER... It prints what it gets."""

import json
import sys
import time

import grpc
from shop import ChargeRequest, ChargeResponse

policy = {"maxAttempts": 3, "initialBackoff": "0.01s", "maxBackoff": "0.1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}
options = [
    ("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})),
    ("grpc.enable_http_proxy", 0),
]
channel = grpc.insecure_channel(sys.argv[1], options)
charge = channel.unary_unary("/shop.v1.Payments/Charge", ChargeRequest.SerializeToString, ChargeResponse.FromString)

for customer in sys.argv[2:]:
    request = ChargeRequest(request_id=customer + "-" * 100, customer=customer, amount=4200)
    timeout = 0.5 if customer == "slow" else 60
    # grpcio 1.51 garbles a compressed request when its own policy retries it.
    compression = None if customer == "busy" else grpc.Compression.Deflate
    while True:
        call = charge.future(request, timeout=timeout, compression=compression)
        if call.code() not in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.ABORTED):
            break
        print("retrying after", call.code().name, file=sys.stderr, flush=True)
        timeout *= 1.5
        time.sleep(0.05)
    seen = dict([*call.initial_metadata(), *call.trailing_metadata()])
    reply = call.details() if call.exception() else f"{call.result().charge_id.strip()} {seen['region']} {seen['fee-bin'].hex()}"
    print(call.code().name, seen["retryledger-outcome"], reply, "(replay)" if "idempotent-replayed" in seen else "(live)")
