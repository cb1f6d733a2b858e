"""A payment service on Flask that knows nothing of idempotency. GET /effects counts its charges."""

import threading

from flask import Flask, abort, redirect

app = Flask(__name__)
charges = []


def charge():
    charges.append(None)
    return f"charge {len(charges)}"


@app.post("/pay/")
def pay():
    return charge()


@app.post("/slow")
def slow():
    """Answers 408 when the time is up, and cannot stop the work."""
    charge()
    work = threading.Thread(target=threading.Event().wait, daemon=True)
    work.start()
    work.join(timeout=0.1)
    abort(408)


@app.post("/checkout")
def checkout():
    charge()
    return redirect("/receipt", 303)


@app.post("/order")
def order():
    charge()
    return redirect("/receipt")


@app.post("/moved")
def moved():
    return redirect("/receipt", 301)


@app.post("/authorize")
def authorize():
    return redirect("/login")


@app.get("/receipt")
def receipt():
    return "receipt"


@app.get("/login")
def login():
    return "please log in"


@app.get("/effects")
def effects():
    return str(len(charges))
