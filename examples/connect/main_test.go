package main

import (
	"os"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestTwoCallsMakeOneCharge(t *testing.T) {
	agreements, err := os.ReadFile("../grpc/agreements.yaml")
	if err != nil {
		t.Fatal(err)
	}
	*ledgerAddr = sdktest.New(t, string(agreements)).Addr()
	var out strings.Builder
	err = run(t.Context(), &out)
	lines := strings.Split(strings.TrimSpace(out.String()), "\n")
	if err != nil || len(lines) != 3 || lines[0] != "charged 4200 cents" || !strings.HasPrefix(lines[1], "paid: charge-") || lines[2] != lines[1] {
		t.Errorf("printed %q, %v", lines, err)
	}
}
