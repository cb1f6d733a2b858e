"""A payment service that knows nothing of idempotency: server.py [CERT KEY]. It prints each charge."""

import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from shop import ChargeRequest, ChargeResponse

busy = ["busy"]


def charge(request, context):
    if request.customer in busy:
        busy.clear()
        context.set_trailing_metadata([("retryledger-outcome", "not_applied")])
        context.abort(grpc.StatusCode.UNAVAILABLE, "try later")
    charge_id = uuid.uuid4().hex
    print("charged", request.customer, charge_id, flush=True)
    if request.customer == "slow":
        sys.stdin.readline()
    if request.customer == "poor":
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "100 % déclinée")
    context.send_initial_metadata([("region", "eu")])
    context.set_trailing_metadata([("fee-bin", b"\x00\xff")])
    # Only what shrinks is compressed.
    return ChargeResponse(charge_id=charge_id + " " * 500)


server = grpc.server(ThreadPoolExecutor(4), compression=grpc.Compression.Deflate)
handler = grpc.unary_unary_rpc_method_handler(charge, ChargeRequest.FromString, ChargeResponse.SerializeToString)
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.v1.Payments", {"Charge": handler})])
if sys.argv[1:]:
    cert, key = (Path(name).read_bytes() for name in sys.argv[1:])
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, cert)]))
else:
    port = server.add_insecure_port("127.0.0.1:0")
server.start()
print(f"Running on 127.0.0.1:{port}", flush=True)
server.wait_for_termination()
