// Package client holds no code. Its tests take every kind of guarded work through an outage of the ledger.
package client
