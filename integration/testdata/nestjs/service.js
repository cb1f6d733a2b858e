// A payment service on NestJS that knows nothing of idempotency. GET /effects counts its charges.
import "reflect-metadata";
import { Controller, Get, Module, Post, Redirect, RequestTimeoutException } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { catchError, throwError, timeout, TimeoutError } from "rxjs";

// It answers 408 when the time is up, and cannot stop the handler.
const timeoutInterceptor = {
  intercept: (_context, next) =>
    next.handle().pipe(
      timeout(100),
      catchError((error) => throwError(() => (error instanceof TimeoutError ? new RequestTimeoutException() : error))),
    ),
};

let effects = 0;

class Payments {}

// Plain JavaScript has no decorators, so they are applied by hand.
function route(name, decorators, handler) {
  Object.defineProperty(Payments.prototype, name, Reflect.decorate(decorators, Payments.prototype, name, { value: handler }));
}

route("slow", [Post("slow")], () => new Promise(() => effects++));
route("checkout", [Post("checkout"), Redirect("/receipt", 303)], () => void effects++);
route("order", [Post("order"), Redirect("/receipt")], () => void effects++);
route("moved", [Post("moved"), Redirect("/receipt", 301)], () => {});
route("authorize", [Post("authorize"), Redirect("/login")], () => {});
route("receipt", [Get("receipt")], () => "receipt");
route("login", [Get("login")], () => "please log in");
route("effects", [Get("effects")], () => String(effects));

class Service {}
Controller()(Payments);
Module({ controllers: [Payments] })(Service);

const app = await NestFactory.create(Service, { logger: ["error"] });
app.useGlobalInterceptors(timeoutInterceptor);
await app.listen(0, "127.0.0.1");
console.log(`Running on ${await app.getUrl()}`);
