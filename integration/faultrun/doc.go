// Package faultrun runs real servers, senders and receivers while it kills and
// pauses them, and breaks their networks and databases. It then checks what the
// parties were told against the effects, which are counted outside the ledger.
//
// It holds only a test, which takes about a minute and prints its figures
// under -v. Flags make it longer:
//
//	go test ./integration/faultrun -v -count=1 -timeout=30m -operations=100000 -faults=200
package faultrun
