"""Creates a payment intent for each amount with Stripe's Python library, its
own retries on, and prints what the library's caller sees."""

import json
import sys
from urllib.parse import urlsplit

import stripe


def create(amount: int, key: str) -> dict[str, str | int]:
    try:
        intent = stripe.PaymentIntent.create(amount=amount, currency="eur", idempotency_key=key or None)
    except stripe.error.StripeError as error:
        return {"error": error.user_message, "status": error.http_status, "kind": type(error).__name__}
    return {"id": intent.id, "status": intent.last_response.code}


base, amounts, key = sys.argv[1:]
if urlsplit(base).hostname != "127.0.0.1":
    sys.exit(f"{base} is not on 127.0.0.1")

stripe.api_base, stripe.api_key = base, "sk_test_local"
stripe.max_network_retries, stripe.enable_telemetry = 2, False
for amount in amounts.split(","):
    print(json.dumps(create(int(amount), key)))
